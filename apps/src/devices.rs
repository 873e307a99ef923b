//! What `info` and `check` say of GPUs.

use gasline::{Device, DeviceClass};
use gasline_core::extension::device_path;

pub const CLASSES: [(&str, DeviceClass); 2] =
    [("cuda", DeviceClass::Cuda), ("hip", DeviceClass::Hip)];

/// How the memory of the first device of `class` crosses a conduit, if there is such a device and the
/// conduit drives adapters. This tries it.
pub fn path(class: DeviceClass, conduit: &str) -> Option<String> {
    let device = ["ofi", "ibv"].contains(&conduit).then(|| Device::open(class, 0))?.ok()?;
    Some(match device_path(device, conduit) {
        Ok(means) => format!("over {conduit}: straight through the adapter, by {means}"),
        Err(cause) => format!("over {conduit}: staged through the host, since {cause}"),
    })
}
