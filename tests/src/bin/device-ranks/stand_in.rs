//! Cases that need the stand-in driver, to count its calls or to stall its streams.

use std::ffi::{CStr, c_char};

use gasline::raw::{Completion, Event, Mode, Strided};
use gasline::{Device, DeviceClass, Error};

use crate::client::*;

const LEN: usize = 8 << 20;

fn count(what: &CStr) -> usize {
    type Count = unsafe extern "C" fn(*const c_char) -> usize;
    // SAFETY: that is its type.
    unsafe { driver_function::<Count>("stand_in_count")(what.as_ptr()) }
}

fn hold(is_held: bool) {
    // SAFETY: that is its type.
    unsafe { driver_function::<unsafe extern "C" fn(i32)>("stand_in_hold")(is_held.into()) }
}

/// Each rank uses the device of its own number. Neighbours copy directly, and others stage.
pub fn paths() {
    let runtime = join(LEN);
    let device = Device::open(DeviceClass::Cuda, runtime.rank() as i32).unwrap();
    let gpu = publish(runtime, &runtime.create_device_segment(device, LEN).unwrap());
    let (host, (at, base)) = (Memory::attached(runtime), gpu.of(runtime, next(runtime)));
    assert_eq!([count(c"pinned"), count(c"imports")], [0, 0]);
    barrier(runtime);

    let (before, mut done) = (count(c"copies"), Event::new());
    let (local, address, counts) = (host.at(0), base, &[2000]);
    let rows = Strided {
        local,
        local_strides: &[4000],
        address,
        remote_strides: &[3000],
        element: 1000,
        counts,
    };
    barrier(runtime);
    // SAFETY: the ranges are in their segments, whose contents do not matter.
    unsafe {
        runtime.put_strided(at, &rows, None, Completion::new(&mut done)).unwrap();
        for _ in 0..10 {
            runtime.put(at, base, host.at(0), LEN, Completion::new(&mut done)).unwrap();
        }
    }
    runtime.quiesce().unwrap();
    let found = [count(c"copies") - before, count(c"imports"), count(c"pinned")];
    let is_neighbour = runtime.neighbours().contains(&at.rank);
    assert_eq!(found, if is_neighbour { [11, 1, LEN] } else { [84, 0, 32 << 20] });
    assert_eq!([count(c"contexts"), count(c"pageable copies")], [1, 0]);
    assert!(count(c"streams") <= 16);
    runtime.finish().unwrap();
}

/// One thread's stalled transfers hold up no other thread's.
pub fn independence() {
    let runtime = join(4096);
    let (host, gpu) = (Memory::attached(runtime), Memory::on_device(runtime, 4096));
    let (at, base) = gpu.of(runtime, next(runtime));
    // SAFETY: the ranges are in their segments, whose contents do not matter.
    let put = |done: Completion<'_>| unsafe { runtime.put(at, base, host.at(0), 8, done) };
    let mut stalled = vec![Event::new(); 16];
    let (stall, unheld) = (
        |event: &mut Event| put(Completion::new(event)).unwrap(),
        || complete(runtime, put).unwrap(),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            hold(true);
            stalled.iter_mut().for_each(stall);
            let mut more = Event::new();
            let refused = put(Completion { mode: Mode::Immediate, ..Completion::new(&mut more) });
            assert_eq!(refused, Err(Error::WouldBlock));
            std::thread::scope(|scope| drop(scope.spawn(unheld)));
        });
    });
    unheld();
    assert!(!stalled.iter().any(Event::is_done));
    hold(false);
    stalled.iter().for_each(|event| runtime.wait(event).unwrap());
    runtime.finish().unwrap();
}
