//! Opening a device through libmlx5.

use std::path::Path;

use super::check_ptr;
use super::mlx5_sys::{self as dv, Direct};
use super::sys::{self, Opaque};

/// libmlx5's functions for a device, and whether the device computes CRC32C signatures.
pub(super) struct Mlx5 {
    pub(super) direct: Direct,
    pub(super) signs: bool,
}

impl Mlx5 {
    /// Opens a device with DEVX, which its keys need.
    ///
    /// # Safety
    ///
    /// `listed` must be an entry of a live device list.
    pub(super) unsafe fn open(
        library: &Path,
        listed: Opaque,
    ) -> Result<(*mut sys::Context, Self), String> {
        let direct = Direct::load(library)?;
        let mut attr = dv::ContextAttr { flags: dv::MLX5DV_CONTEXT_FLAGS_DEVX, comp_mask: 0 };
        let signatures = dv::MLX5DV_CONTEXT_MASK_SIGNATURE_OFFLOAD;
        let mut caps = dv::Caps { comp_mask: signatures, ..Default::default() };
        // SAFETY: the caller vouches for the device, and the structures reach as far as is asked.
        unsafe {
            if !(direct.mlx5dv_is_supported)(listed) {
                return Err("the NIC is not an mlx5 device".into());
            }
            let context = (direct.mlx5dv_open_device)(listed, &raw mut attr);
            let context = check_ptr("open the NIC with DEVX", context).map_err(|error| error.0)?;
            let signs = (direct.mlx5dv_query_device)(context, &raw mut caps) == 0
                && caps.comp_mask & signatures != 0
                && caps.block_prot & dv::MLX5DV_SIG_PROT_CAP_CRC != 0
                && caps.crc_type & dv::MLX5DV_SIG_CRC_TYPE_CAP_CRC32C != 0
                && caps.block_size & dv::MLX5DV_BLOCK_SIZE_CAP_4096 != 0;
            Ok((context, Self { direct, signs }))
        }
    }
}
