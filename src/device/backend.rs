//! Choosing between the direct path and verbs.

use std::str::FromStr;
use std::{env, fmt};

use crate::error::{Error, ErrorKind, Result};
use crate::sys::{Context, Mlx5};

const VARIABLE: &str = "MLX5_DIRECT_BACKEND";

/// These make libmlx5 sign WQEs and shift the receive layout, and an export does not show it.
const SIGNATURE_VARIABLES: [&str; 2] = ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"];

/// How requests reach a device. The API and the completions are the same on both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// WQEs go straight into an mlx5 device's rings.
    Direct,
    /// WQEs are turned into `ibv_post_send` calls, on any InfiniBand or RoCE device.
    Verbs,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Verbs => "verbs",
        })
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Direct, Self::Verbs]
            .into_iter()
            .find(|backend| text.trim().eq_ignore_ascii_case(&backend.to_string()))
            .ok_or_else(|| {
                Error::invalid(format!("{text:?} is not a back end: use direct or verbs"))
            })
    }
}

pub(crate) struct Choice {
    /// Present on the direct path.
    pub(crate) direct: Option<&'static Mlx5>,
    pub(crate) reason: String,
}

pub(crate) fn choose(context: &Context, forced: Option<Backend>) -> Result<Choice> {
    let wish = match forced {
        Some(backend) => Some((backend, "the program")),
        None => from_environment()?.map(|backend| (backend, VARIABLE)),
    };
    if let Some((Backend::Verbs, who)) = wish {
        return Ok(Choice { direct: None, reason: format!("{who} asks for verbs") });
    }
    match (direct(context), wish) {
        (Ok(mlx5), _) => {
            Ok(Choice { direct: Some(mlx5), reason: "libmlx5 drives this device".into() })
        }
        (Err(error), None) => Ok(Choice { direct: None, reason: error.to_string() }),
        (Err(error), Some((_, who))) => {
            Err(error.note(format_args!("{who} asks for the direct path, but only verbs can work")))
        }
    }
}

fn from_environment() -> Result<Option<Backend>> {
    let value = env::var_os(VARIABLE).unwrap_or_default();
    match value.to_string_lossy().trim() {
        auto if auto.is_empty() || auto.eq_ignore_ascii_case("auto") => Ok(None),
        name => name
            .parse()
            .map(Some)
            .map_err(|error: Error| error.note(format_args!("see {VARIABLE}"))),
    }
}

fn direct(context: &Context) -> Result<&'static Mlx5> {
    let unsupported = |message: String| Err(Error::new(ErrorKind::Unsupported, message));
    let mlx5 = Mlx5::get()?;
    if !context.is_mlx5(mlx5) {
        return unsupported(format!("{} is not an mlx5 device", context.name()));
    }
    match SIGNATURE_VARIABLES.into_iter().find(|name| env::var_os(name).is_some()) {
        Some(name) => {
            unsupported(format!("{name} turns WQE signatures on: unset it for the direct path"))
        }
        None => Ok(mlx5),
    }
}
