use gasline::{Atomic, Handler, Shared, World};

fn not_plain_data(world: &World) {
    let _ = world.alloc::<bool>(1);
}

fn put_to_an_atomic(cells: &Shared<Atomic<u64>>) {
    let _ = cells.at(0, 0).unwrap().put(1);
}

fn atomic_on_plain_data(words: &Shared<u64>) {
    let _ = words.at(0, 0).unwrap().fetch_add(1);
}

fn wrong_argument(handler: &Handler<u64>) {
    let _ = handler.send(0, &1.5f64);
}

fn unsynchronised_handler(world: &World) {
    let count = std::cell::Cell::new(0);
    let _ = world.handler(move |_, ()| count.set(1));
}

fn main() {}
