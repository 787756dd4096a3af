//! Small messages into memory whose iova is the address of something else.

use mlx5_direct::{Memory, QpBuilder, Rc};
use mlx5_testkit::driver::*;

cases!([direct, verbs]: a_small_message_reaches_its_buffer_and_not_the_iova);

fn a_small_message_reaches_its_buffer_and_not_the_iova(rig: &Rig) {
    let tunes: [fn(QpBuilder<Rc>) -> QpBuilder<Rc>; 3] =
        [|qp| qp.scatter_to_cqe(true), |qp| qp.windows(), |qp| qp.scatter_to_cqe(true).windows()];
    let mut bystander = Memory::zeroed(4096).unwrap();
    let iova = bystander.as_mut_slice().as_ptr().addr() as u64;
    for (tune, has_srq) in tunes.into_iter().flat_map(|tune| [(tune, false), (tune, true)]) {
        let mut cq = rig.cq(512);
        let mut srq = rig.pd.srq(&cq).depth(4).build().unwrap();
        let builder = tune(rig.pd.rc(&cq));
        let mut qp = looped(if has_srq { builder.srq(&srq) } else { builder });
        let memory = Memory::zeroed(4096).unwrap().with_iova(iova);
        let buffer = rig.pd.buffers_in(memory, 4096).unwrap().remove(0);
        if has_srq { srq.receive(1, buffer) } else { qp.receive(1, buffer) }.unwrap();
        qp.send().inline(b"small").unwrap();
        qp.ring();
        assert_eq!(contents(&one(&mut cq)), b"small");
        assert_eq!(bystander.as_mut_slice()[..8], [0; 8]);
    }
}
