//! One way to connect and send on RC, UC and UD.

use mlx5_direct::{Address, Destination, QueuePair, Rc, Request, Transport, Uc, Ud, kind};

pub(crate) trait QpType: Transport + Sized {
    /// What a send needs to know of the peer: an address handle on UD, and otherwise nothing.
    type Ah;
    /// The bytes before the payload in a receive buffer.
    const GRH_BYTES: usize = 0;

    fn connect(qp: &mut QueuePair<Self>, peer: &Address) -> mlx5_direct::Result<Self::Ah>;
    fn send<'q>(qp: &'q mut QueuePair<Self>, ah: &'q Self::Ah) -> Request<'q, kind::Message>;
}

macro_rules! connected {
    ($($transport:ty),+) => {$(
        impl QpType for $transport {
            type Ah = ();

            fn connect(qp: &mut QueuePair<Self>, peer: &Address) -> mlx5_direct::Result<()> {
                qp.connect(peer)
            }

            fn send<'q>(qp: &'q mut QueuePair<Self>, (): &()) -> Request<'q, kind::Message> {
                qp.send()
            }
        }
    )+};
}

connected!(Rc, Uc);

impl QpType for Ud {
    type Ah = Destination;
    const GRH_BYTES: usize = mlx5_hwdefs::GRH_BYTES;

    fn connect(qp: &mut QueuePair<Self>, peer: &Address) -> mlx5_direct::Result<Destination> {
        qp.destination(peer)
    }

    fn send<'q>(qp: &'q mut QueuePair<Self>, ah: &'q Destination) -> Request<'q, kind::Message> {
        qp.send_to(ah)
    }
}
