//! One way to connect and send on RC, UC and UD.

use mlx5_direct::{Address, Destination, QueuePair, Rc, Request, Transport, Uc, Ud, kind};

/// What lies before the payload of a received datagram.
pub(crate) const GRH_BYTES: usize = 40;

/// What differs between the transports.
pub(crate) trait Link: Transport + Sized {
    /// What a send needs to know of the peer.
    type Peer;
    const DATAGRAM: bool;

    fn connect(qp: &mut QueuePair<Self>, peer: &Address) -> mlx5_direct::Result<Self::Peer>;
    fn message<'q>(qp: &'q mut QueuePair<Self>, to: &'q Self::Peer) -> Request<'q, kind::Message>;
}

macro_rules! connected {
    ($($transport:ty),+) => {$(
        impl Link for $transport {
            type Peer = ();
            const DATAGRAM: bool = false;

            fn connect(qp: &mut QueuePair<Self>, peer: &Address) -> mlx5_direct::Result<()> {
                qp.connect(peer)
            }

            fn message<'q>(qp: &'q mut QueuePair<Self>, (): &()) -> Request<'q, kind::Message> {
                qp.send()
            }
        }
    )+};
}

connected!(Rc, Uc);

impl Link for Ud {
    type Peer = Destination;
    const DATAGRAM: bool = true;

    fn connect(qp: &mut QueuePair<Self>, peer: &Address) -> mlx5_direct::Result<Destination> {
        qp.destination(peer)
    }

    fn message<'q>(qp: &'q mut QueuePair<Self>, to: &'q Destination) -> Request<'q, kind::Message> {
        qp.send_to(to)
    }
}
