//! The CPUs that the loading thread had before any library's constructor ran.
//!
//! A constructor of ours would be too late, since those of shared libraries such as OpenMP's come
//! first, and a library may have no `.preinit_array`. But the loader resolves indirect functions
//! before it runs any constructor. So this module lists an empty indirect function as a constructor,
//! and its resolver reads the CPUs. The C library cannot be called so early, hence the assembly.

use nix::sched::CpuSet;

/// It has the version, since one program may link two versions of this crate.
macro_rules! saved {
    () => {
        concat!(
            "gasline_cpus_at_load_",
            env!("CARGO_PKG_VERSION_MAJOR"),
            "_",
            env!("CARGO_PKG_VERSION_MINOR")
        )
    };
}

#[cfg(all(target_env = "gnu", target_arch = "x86_64"))]
macro_rules! resolver {
    () => {
        concat!(
            "endbr64; mov eax, {call}; xor edi, edi; mov esi, {size}; lea rdx, [rip + ",
            saved!(),
            "]\n",
            "syscall; lea rax, [rip + 2f]; ret\n",
            "2: endbr64; ret",
        )
    };
}

#[cfg(all(target_env = "gnu", target_arch = "aarch64"))]
macro_rules! resolver {
    () => {
        concat!(
            "hint 34; mov x8, {call}; mov x0, 0; mov x1, {size}; adrp x2, ",
            saved!(),
            "\n",
            "add x2, x2, :lo12:",
            saved!(),
            "; svc 0; adr x0, 2f; ret\n",
            "2: hint 34; ret",
        )
    };
}

#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
std::arch::global_asm!(
    ".pushsection .bss.gasline_cpus, \"aw\", %nobits",
    ".balign 8",
    concat!(".globl ", saved!()),
    concat!(".hidden ", saved!()),
    concat!(saved!(), ": .zero {size}"),
    ".popsection",
    ".pushsection .text.gasline_cpus, \"ax\", %progbits",
    ".balign 4",
    ".type gasline_save_cpus, %gnu_indirect_function",
    "gasline_save_cpus:",
    resolver!(),
    ".popsection",
    ".pushsection .init_array, \"aw\", %init_array",
    ".balign 8",
    ".quad gasline_save_cpus",
    ".popsection",
    call = const libc::SYS_sched_getaffinity,
    size = const size_of::<CpuSet>(),
);

/// It is empty on other processors, and if the kernel would not say.
pub fn cpus() -> CpuSet {
    #[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        // SAFETY: it is defined above with this type's size, any bits are a set, and it is written
        // only before the program runs.
        unsafe extern "C" {
            #[link_name = saved!()]
            safe static SAVED: CpuSet;
        }
        SAVED
    }
    #[cfg(not(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))))]
    CpuSet::new()
}
