//! Each rank writes to the next one's memory, and then asks it a question.

fn main() {
    gasline::run(|world| {
        let (me, next) = (world.rank(), (world.rank() + 1) % world.size());
        let inbox = world.alloc::<u32>(1)?;
        let square = world.handler(|_from, number: u32| number * number)?;

        inbox.at(next, 0)?.put(me)?;
        world.barrier()?;
        let heard = inbox.at(me, 0)?.get()?;
        println!("rank {me} heard from {heard}, whose square is {}", square.call(next, &heard)?);
        Ok(())
    });
}
