//! Choosing between the direct path and verbs.

use std::env;
use std::str::FromStr;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::{Context, Mlx5};
use crate::util::display;

const VARIABLE: &str = "MLX5_DIRECT_BACKEND";

/// These make libmlx5 sign WQEs and shift the receive layout, which `mlx5dv_init_obj` hides.
const SIGNATURE_VARIABLES: [&str; 2] = ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"];

/// The way in which requests reach a device: directly, or through verbs. The API and the
/// completions are the same on both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// WQEs go straight into an mlx5 device's rings.
    Direct,
    /// WQEs are turned into `ibv_post_send` calls, on any InfiniBand or RoCE device.
    Verbs,
}

display! { Backend { Direct => "direct", Verbs => "verbs" } }

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "direct" => Ok(Self::Direct),
            "verbs" => Ok(Self::Verbs),
            _ => Err(Error::invalid(format!("{text:?} is not a back end: use direct or verbs"))),
        }
    }
}

/// Returns libmlx5 if the device is to take the direct path, and the reason for the choice.
pub(super) fn choose(
    context: &Context,
    forced: Option<Backend>,
) -> Result<(Option<&'static Mlx5>, String)> {
    let (wanted, who) =
        if forced.is_some() { (forced, "the program") } else { (from_environment()?, VARIABLE) };
    if wanted == Some(Backend::Verbs) {
        return Ok((None, format!("{who} asks for verbs")));
    }
    match direct(context) {
        Ok(mlx5) => Ok((Some(mlx5), "libmlx5 drives this device".into())),
        Err(error) if wanted.is_none() => Ok((None, error.to_string())),
        Err(error) => {
            Err(error.note(format!("{who} asks for the direct path, but only verbs can work")))
        }
    }
}

fn from_environment() -> Result<Option<Backend>> {
    let value = env::var_os(VARIABLE).unwrap_or_default();
    match value.to_string_lossy().trim() {
        auto if auto.is_empty() || auto.eq_ignore_ascii_case("auto") => Ok(None),
        name => {
            Backend::from_str(name).map(Some).map_err(|error| error.note(format!("see {VARIABLE}")))
        }
    }
}

fn direct(context: &Context) -> Result<&'static Mlx5> {
    let unsupported = |message: String| Err(Error::new(ErrorKind::Unsupported, message));
    let mlx5 = Mlx5::get()?;
    if !context.is_mlx5(mlx5) {
        return unsupported(format!("{} is not an mlx5 device", context.name()));
    }
    if let Some(name) = SIGNATURE_VARIABLES.into_iter().find(|name| env::var_os(name).is_some()) {
        return unsupported(format!(
            "{name} turns WQE signatures on: unset it for the direct path"
        ));
    }
    Ok(mlx5)
}
