//! The operators of reductions.

use std::ffi::c_void;

use gasline_conduit::{AtomicOp, AtomicType};

use crate::float::Extremes;
use crate::{Error, Result};

/// Sets each of the `count` elements of `right` to the one of `left` combined with it.
///
/// ```
/// # use gasline_core::raw::*;
/// use std::ffi::c_void;
///
/// /// Keeps the value of the lowest rank.
/// unsafe extern "C" fn first(left: *const c_void, right: *mut c_void, n: usize, _: *const c_void) {
///     // SAFETY: each side has `n` elements, of one byte.
///     unsafe { right.cast::<u8>().copy_from(left.cast(), n) };
/// }
///
/// // SAFETY: it touches only its operands.
/// assert!(unsafe { Reduction::user(1, first, std::ptr::null()) }.is_ok());
/// ```
pub type UserOperator = unsafe extern "C" fn(
    left: *const c_void,
    right: *mut c_void,
    count: usize,
    data: *const c_void,
);

/// Takes the output, the two inputs and a count.
type Kernel = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// The same, and then a closure of a Rust program's.
type ClosureKernel = unsafe fn(*mut u8, *const u8, *const u8, usize, *const ());

#[derive(Debug, Clone, Copy)]
enum Operator {
    BuiltIn(Kernel),
    Closure(ClosureKernel, usize),
    User(UserOperator, usize),
}

/// An associative operator, which need not commute, on elements of one size.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let sum = Reduction::built_in(AtomicType::U32, AtomicOp::Add)?;
/// let mut counts = [1u32, 2];
/// let at = counts.as_mut_ptr().cast();
/// let mut done = Event::new();
/// // SAFETY: the buffer has two elements, and outlasts the wait.
/// unsafe { runtime.allreduce(runtime.world(), (at, at), 2, sum, &mut done) }?;
/// runtime.wait(&done)?;
/// assert_eq!(counts, [runtime.size(), 2 * runtime.size()]);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// [`Invalid`](crate::Error::Invalid) for an operation that is no reduction on its type, or for
/// elements of no size.
#[derive(Debug, Clone, Copy)]
pub struct Reduction {
    operator: Operator,
    size: usize,
    code: u8,
}

const USER: u8 = u8::MAX;

/// The elements that a built-in operator combines at a time.
const BLOCK: usize = 8;

/// A block of a user operator's work, which stays in the first-level cache.
const USER_BLOCK: usize = 8 << 10;

/// Elements up to this size may share a vector. Blocks of larger ones would only fill the stack.
const LARGEST_IN_BLOCKS: usize = 32;

/// Runs an operator with the widest vectors that are known to help. They keep more reads
/// under way at once, which counts most when an operand is in another core's cache.
///
/// # Safety
/// Each has `count` elements, at any alignment. `out` is one of the inputs or apart from both.
#[inline]
#[doc(hidden)]
pub unsafe fn combine_each<T: Copy>(
    out: *mut T,
    left: *const T,
    right: *const T,
    count: usize,
    op: impl Fn(T, T) -> T,
) {
    #[cfg(target_arch = "x86_64")]
    if count >= BLOCK && size_of::<T>() <= LARGEST_IN_BLOCKS && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has the feature, and the caller vouches for the elements.
        return unsafe {
            with_avx2(
                #[inline(always)]
                || in_blocks(out, left, right, count, op),
            )
        };
    }
    // SAFETY: the caller's promise.
    unsafe { in_blocks(out, left, right, count, op) }
}

/// The output may be either input. Whole blocks are read before they are written, so the compiler
/// can use vectors even so. It is inlined so that it gets its caller's instruction set.
#[inline(always)]
unsafe fn in_blocks<T: Copy>(
    out: *mut T,
    left: *const T,
    right: *const T,
    count: usize,
    op: impl Fn(T, T) -> T,
) {
    let whole = if size_of::<T>() <= LARGEST_IN_BLOCKS { count - count % BLOCK } else { 0 };
    // SAFETY: every index is below `count`, and the caller vouches for that many elements.
    unsafe {
        for at in (0..whole).step_by(BLOCK) {
            one_block(out.add(at), left.add(at), right.add(at), &op);
        }
        for at in whole..count {
            out.add(at)
                .write_unaligned(op(left.add(at).read_unaligned(), right.add(at).read_unaligned()));
        }
    }
}

/// It is a function of its own so that, where it is not called, its arrays take no stack.
#[inline]
unsafe fn one_block<T: Copy>(out: *mut T, left: *const T, right: *const T, op: impl Fn(T, T) -> T) {
    // SAFETY: the caller vouches for a block of each.
    unsafe {
        let left = left.cast::<[T; BLOCK]>().read_unaligned();
        let right = right.cast::<[T; BLOCK]>().read_unaligned();
        let block: [T; BLOCK] = std::array::from_fn(|index| op(left[index], right[index]));
        out.cast::<[T; BLOCK]>().write_unaligned(block);
    }
}

macro_rules! kernel {
    ($ty:ty, $op:expr) => {
        // SAFETY: `Reduction::combine` passes on its caller's promise.
        Some(|out, left, right, count| unsafe {
            combine_each::<$ty>(out.cast(), left.cast(), right.cast(), count, $op)
        })
    };
}

macro_rules! integer_kernel {
    ($ty:ty, $op:expr) => {
        match $op {
            AtomicOp::Add => kernel!($ty, <$ty>::wrapping_add),
            AtomicOp::Mul => kernel!($ty, <$ty>::wrapping_mul),
            AtomicOp::Min => kernel!($ty, <$ty>::min),
            AtomicOp::Max => kernel!($ty, <$ty>::max),
            AtomicOp::And => kernel!($ty, |a, b| a & b),
            AtomicOp::Or => kernel!($ty, |a, b| a | b),
            AtomicOp::Xor => kernel!($ty, |a, b| a ^ b),
            _ => None,
        }
    };
}

macro_rules! float_kernel {
    ($ty:ty, $op:expr) => {
        match $op {
            AtomicOp::Add => kernel!($ty, |a, b| a + b),
            AtomicOp::Mul => kernel!($ty, |a, b| a * b),
            AtomicOp::Min => kernel!($ty, <$ty>::least),
            AtomicOp::Max => kernel!($ty, <$ty>::greatest),
            _ => None,
        }
    };
}

impl Reduction {
    /// `Add`, `Mul`, `Min` or `Max`; or on integers `And`, `Or` or `Xor`. The least or
    /// greatest of values that include a NaN is NaN.
    #[inline(always)]
    pub fn built_in(ty: AtomicType, op: AtomicOp) -> Result<Self> {
        let kernel: Option<Kernel> = match ty {
            AtomicType::I32 => integer_kernel!(i32, op),
            AtomicType::U32 => integer_kernel!(u32, op),
            AtomicType::I64 => integer_kernel!(i64, op),
            AtomicType::U64 => integer_kernel!(u64, op),
            AtomicType::F32 => float_kernel!(f32, op),
            AtomicType::F64 => float_kernel!(f64, op),
        };
        let kernel =
            kernel.ok_or_else(|| Error::invalid(format!("{op:?} is no reduction on {ty:?}")))?;
        let code = (op as u8) << 4 | ty as u8;
        Ok(Self { operator: Operator::BuiltIn(kernel), size: ty.size(), code })
    }

    /// An operator of the caller's on elements of `size` bytes. It counts as a handler.
    ///
    /// # Safety
    /// Until each reduction that uses it is done, any thread may call `operator` with `data`, on
    /// the caller's buffers or on copies that are aligned to 16 bytes.
    pub unsafe fn user(size: usize, operator: UserOperator, data: *const c_void) -> Result<Self> {
        Self::custom(size, Operator::User(operator, data as usize))
    }

    /// One that writes its result anywhere, and so needs no copy of an operand.
    ///
    /// # Safety
    /// Until each reduction that uses it is done, any thread may call `kernel` with `closure`.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn closure(size: usize, kernel: ClosureKernel, closure: *const ()) -> Result<Self> {
        Self::custom(size, Operator::Closure(kernel, closure as usize))
    }

    #[inline]
    fn custom(size: usize, operator: Operator) -> Result<Self> {
        if size == 0 {
            return Err(Error::invalid("the elements of a reduction need at least one byte"));
        }
        Ok(Self { operator, size, code: USER })
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// Not zero, and equal for operators that members may use together.
    #[inline]
    pub(super) fn code(&self) -> u8 {
        self.code
    }

    pub(super) fn describe(code: u8) -> String {
        match (
            AtomicOp::ALL.get(usize::from(code >> 4)),
            AtomicType::ALL.get(usize::from(code & 0xf)),
        ) {
            (Some(op), Some(ty)) => format!("{op:?} on {ty:?}"),
            _ => "a user operator".into(),
        }
    }

    /// Sets `out` to `left` combined with `right`.
    ///
    /// # Safety
    /// Each has `len` bytes of whole elements. `out` is one of the inputs or apart from both.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
        let (operator, data) = match self.operator {
            Operator::BuiltIn(kernel) => {
                // SAFETY: the caller's promise. A built-in element is 4 or 8 bytes.
                return unsafe { kernel(out, left, right, len >> self.size.ilog2()) };
            }
            Operator::Closure(kernel, closure) => {
                // SAFETY: the caller's promise, and `closure`'s caller's.
                return unsafe { kernel(out, left, right, len / self.size, closure as *const ()) };
            }
            Operator::User(operator, data) => (operator, data as *const c_void),
        };
        // The operator overwrites its right input, so that must first be copied.
        let block = (USER_BLOCK / self.size).max(1) * self.size;
        let mut spare =
            vec![0u128; if out.cast_const() == left { block.min(len).div_ceil(16) } else { 0 }];
        for at in (0..len).step_by(block) {
            let len = block.min(len - at);
            // SAFETY: the caller's promise, and `user`'s caller's.
            unsafe {
                let work = if spare.is_empty() { out.add(at) } else { spare.as_mut_ptr().cast() };
                if work.cast_const() != right.add(at) {
                    work.copy_from(right.add(at), len);
                }
                operator(left.add(at).cast(), work.cast(), len / self.size, data);
                if !spare.is_empty() {
                    out.add(at).copy_from(work, len);
                }
            }
        }
    }
}
