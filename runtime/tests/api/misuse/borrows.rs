use gasline::{Distribution, Result, Shared, World, scope};

fn pointer_after_free(shared: Shared<u64>) -> Result<()> {
    let pointer = shared.at(0, 0)?;
    shared.free()?;
    pointer.put(1)
}

fn pointer_in_local_mode(mut shared: Shared<u64>) -> Result<()> {
    let pointer = shared.at(0, 0)?;
    shared.with_local(|_| pointer.put(1))?
}

fn slice_in_shared_mode(shared: &mut Shared<u64>) -> Result<&mut [u64]> {
    shared.with_local(|mine| mine)
}

fn buffer_read_during_get(shared: &Shared<u64>, buffer: &mut [u64]) -> Result<u64> {
    scope(|scope| {
        scope.get(shared.on(0)?, buffer)?;
        Ok(buffer[0])
    })
}

fn buffer_gone_during_put(shared: &Shared<u64>) -> Result<()> {
    scope(|scope| {
        let values = vec![1];
        scope.put(shared.on(0)?, &values)
    })
}

fn handler_outlives_its_data(world: &World) -> Result<()> {
    let table = vec![1u8];
    world.handler(|_, index: usize| table[index]).map(drop)
}

fn updates_in_local_mode(world: &World) -> Result<()> {
    let mut array = world.array::<u8>(1, Distribution::Block)?;
    let mut set = array.updater(|value, ()| *value = 1)?;
    array.with_local(|_| ())?;
    set.update(0, ())
}

fn main() {}
