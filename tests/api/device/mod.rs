//! Opening a device, choosing its back end, addressing peers and adopting verbs objects.

mod addresses;
mod adoption;
mod backends;
mod ports;
mod routes;
mod setup;
