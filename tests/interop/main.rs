//! The driver against code that others wrote: upstream libmlx5, `rping` and Wireshark.

mod dc;
mod oracle;
mod rping;
mod tag_matching;
mod tshark;
