//! The PTX interpreter itself: each of its checks on a small kernel with and without the fault, and its fragment
//! layouts against CuTe's.

use std::ffi::CString;

use crate::discovery::assert_mentions;
use crate::stand_in::{StandIn, stand_in};

/// A kernel in which `%base` is the words, `%own` this thread's word of them, `%here` its word of the shared `tile`,
/// and `%first` whether it is thread 0.
fn run(stand_in: &StandIn, body: &str, size: [u32; 2], words: &mut [u32]) -> Result<(), String> {
    let module = format!(
        ".entry test(.param .u64 words) {{
            .reg .b32 %r<16>, %thread, %block, %here; .reg .b64 %base, %own; .reg .pred %p<2>, %first;
            .shared .align 16 .b8 tile[512];
            ld.param.u64 %base, [words]; mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x;
            mul.wide.u32 %own, %thread, 4; add.s64 %own, %own, %base;
            mov.u32 %here, tile; mad.lo.s32 %here, %thread, 4, %here; setp.eq.u32 %first, %thread, 0;
            {body}
        }}"
    );
    stand_in.run(&CString::new(module).unwrap(), "test", size, words)
}

/// The kernel must pass, and must fail with `message` once any one part «between these marks» is taken out.
#[track_caller]
fn assert_each_part_is_needed(stand_in: &StandIn, size: [u32; 2], body: &str, message: &str) {
    let parts: Vec<&str> = body.split(['«', '»']).collect();
    assert!(parts.len() > 1);
    // Each launch has another order of blocks and warps.
    for _ in 0..8 {
        run(stand_in, &parts.concat(), size, &mut [0; 256]).unwrap();
        for left_out in (1..parts.len()).step_by(2) {
            let faulty = [&parts[..left_out], &parts[left_out + 1..]].concat().concat();
            assert_mentions(run(stand_in, &faulty, size, &mut [0; 256]).expect_err(&faulty), &[message]);
        }
    }
}

#[test]
fn a_missing_barrier_is_a_race() {
    let stand_in = stand_in!("quiet" = 1);
    let write_read_write = "st.shared.u32 [%here], %thread; «BARRIER» ld.shared.u32 %r0, [tile+4]; «BARRIER»
        st.shared.u32 [%here], 77;";
    for (threads, body) in [
        (64, &*write_read_write.replace("BARRIER", "bar.sync 0;")),
        // Neither being in one warp nor a shuffle orders memory.
        (32, &write_read_write.replace("BARRIER»", "bar.warp.sync -1;» shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;")),
        (64, "st.shared.u32 [%here], 1; bar.warp.sync -1; «bar.sync 0;» ld.shared.u32 %r0, [tile];"),
        (64, "st.global.u32 [%own], %thread; «bar.sync 0;» @%first ld.global.u8 %r0, [%base+255];"),
        // Thread 0 is the last to read, but not the only one.
        (
            64,
            "ld.shared.u32 %r0, [tile]; «bar.sync 0;» @%first ld.shared.u32 %r0, [tile]; @%first st.shared.u8 [tile+3], 1;",
        ),
        (64, "«@%first» st.shared.u32 [tile], %thread;"),
        (64, "atom.shared.add.u32 %r0, [tile], 1; «bar.sync 0;» ld.shared.u32 %r0, [tile];"),
    ] {
        assert_each_part_is_needed(&stand_in, [1, threads], body, "a race within a block");
    }
}

#[test]
fn blocks_are_ordered_only_by_fences_and_an_atomic() {
    let stand_in = stand_in!("quiet" = 1);
    let last_block_reads = "mul.wide.u32 %own, %block, 4; add.s64 %own, %own, %base;
        setp.eq.u32 %p0, %thread, 40; @%p0 st.global.u32 [%own+4], 7; «membar.gl;» «bar.sync 0;»
        mov.u32 %r0, 0; @%first atom.global.inc.u32 %r0, [%base], 2; «membar.gl;»
        setp.eq.u32 %p0, %r0, 2; bar.red.or.pred %p1, 0, %p0; «@!%p1 ret;»
        ld.global.u32 %r0, [%base+4]; ld.global.u32 %r0, [%base+8]; ld.global.u32 %r0, [%base+12];";
    assert_each_part_is_needed(&stand_in, [3, 64], last_block_reads, "a race between blocks");
    for body in [
        "setp.eq.u32 %p0, %block, 1; «@%p0» st.global.u32 [%own], %block;",
        "setp.eq.u32 %p0, %block, 1; @%p0 st.global.u32 [%own], 5; «@%p0» ld.global.u32 %r0, [%own];",
    ] {
        assert_each_part_is_needed(&stand_in, [2, 32], body, "a race between blocks");
    }
}

#[test]
fn a_copy_is_not_there_until_it_is_waited_for() {
    let stand_in = stand_in!("quiet" = 1);
    let copy = "cp.async.ca.shared.global [%here], [%own], 4;";
    let own = format!(
        "{copy} «cp.async.commit_group;» cp.async.commit_group; «cp.async.wait_group 1;» ld.shared.u32 %r0, [%here];"
    );
    assert_each_part_is_needed(&stand_in, [1, 64], &own, "a copy that was not waited for");
    let anothers = format!(
        "{copy} cp.async.commit_group; bar.sync 0; cp.async.wait_group 0; «bar.sync 0;» ld.shared.u32 %r0, [tile];"
    );
    assert_each_part_is_needed(&stand_in, [1, 32], &anothers, "a race within a block");
}

#[test]
fn an_overlapped_kernel_waits_before_it_writes() {
    let stand_in = stand_in!("quiet" = 1, "overlaps" = 1);
    let body = "ld.global.u32 %r0, [%own]; «griddepcontrol.wait;» st.global.u32 [%own], 1;";
    assert_each_part_is_needed(&stand_in, [1, 32], body, "a race with the kernel before");
}

#[test]
fn what_a_card_would_not_do_is_refused() {
    let stand_in = stand_in!("quiet" = 1);
    for (body, message) in [
        ("frob.u32 %r0, %r1;", "an unknown instruction: frob.u32 %r0, %r1"),
        ("add.sat.s32 %r0, %r1, %r2;", "an unknown instruction: add.sat.s32"),
        ("mov.u32 %r0, %smid;", "an unknown name: %smid"),
        ("ld.global.u32 %r0, [%base+1024];", "outside an allocation"),
        ("ld.global.u32 %r0, [%base+-4];", "an access outside"),
        ("ld.shared.u8 %r0, [tile+512];", "outside a shared variable"),
        ("ld.param.u32 %r0, [words+8];", "outside the parameter"),
        ("ld.global.v2.u32 {%r0, %r1}, [%base+4];", "misaligned"),
        ("st.global.u32 [%own], 1; ld.global.nc.u32 %r0, [%own];", "ld.global.nc"),
        ("@%first bra ALONE; bar.warp.sync -1; ALONE: bar.sync 0;", "wait for each other"),
        ("@%first ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile];", "wait for each other"),
        ("shfl.sync.idx.b32 %r0, %r1, 0, 31, 65535;", "not in its own mask"),
        ("setp.lt.u32 %p0, %thread, 32; @%p0 bra OTHER; bar.sync 0; ret; OTHER: bar.sync 0;", "different barriers"),
        ("AGAIN: bra AGAIN;", "does not end"),
    ] {
        assert_mentions(run(&stand_in, body, [1, 64], &mut [0; 256]).expect_err(body), &[message]);
    }
}

/// The cases that the manual singles out, and that the kernels' own results would seldom show.
#[test]
fn the_edges_of_instructions_are_the_manuals() {
    let stand_in = stand_in!();
    for (instruction, expected) in [
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 99", !0),
        ("shr.s16 %r1, 0x18000, 8; cvt.s32.s16 %r0, %r1", -128i32 as u32),
        ("bfe.s32 %r0, 0xa0, 4, 4", -6i32 as u32),
        ("bfe.u32 %r0, 0xa0000000, 28, 9", 10),
        ("bfi.b32 %r0, 0xff, 1, 28, 8", 0xf000_0001),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x7418", 0x7744_11ff),
        ("dp4a.s32.u32 %r0, 0xff02, 0xff03, 1000", 1000 + 6 - 255),
        ("mul.hi.u32 %r0, -1, -1", !1),
        ("div.u32 %r0, -1, 3", 0x5555_5555),
        ("rem.s32 %r0, -7, 3", !0),
        ("shf.r.wrap.b32 %r0, 0x11223344, 0x55667788, 40", 0x8811_2233),
        ("max.f32 %r0, 0f7FC00000, 0f3F800000", 0x3f80_0000),
        ("add.rz.f32 %r0, 0f3F800000, 0f33C00000", 0x3f80_0000),
        ("add.rn.f32 %r0, 0f3F800000, 0f33C00000", 0x3f80_0001),
        ("cvt.rzi.s32.f32 %r0, 0f7F000000", i32::MAX as u32),
        ("cvt.rni.s32.f32 %r0, 0f40200000", 2),
        ("cvt.rmi.s32.f32 %r0, 0fBF000000", !0),
        ("cvt.f32.f16 %r0, 0x8001", 0xb380_0000),
        ("cvt.rn.f16x2.f32 %r0, 0f3F800000, 0f47800000", 0x3c00_7c00),
        ("sub.f16x2 %r1, 0x42004400, 0x3c003c00; mul.f16x2 %r0, %r1, 0xc0003800", 0xc400_3e00),
        ("ex2.approx.ftz.f32 %r0, 0fC3000000", 0),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 0),
        // These are lane 9's, in segments of eight.
        ("shfl.sync.up.b32 %r0, %thread, 2, 0x1800, -1", 9),
        ("shfl.sync.down.b32 %r0, %thread, 6, 0x181f, -1", 15),
        ("shfl.sync.idx.b32 %r0, %thread, 19, 0x181f, -1", 11),
        ("vote.sync.ballot.b32 %r0, %first, -1", 1),
    ] {
        let mut words = [0; 32];
        run(&stand_in, &format!("{instruction}; st.global.u32 [%own], %r0;"), [1, 32], &mut words).unwrap();
        assert_eq!(words[9], expected, "{instruction}");
    }
}

/// A layout as CuTe writes it, from (lane, value) to a place: each mode's size and stride, the lane's first.
type Layout = &'static [(usize, usize)];

fn places(layout: Layout) -> Vec<usize> {
    layout.iter().fold(vec![0], |inner, &(size, stride)| {
        (0..size).flat_map(|step| inner.iter().map(move |place| place + step * stride)).collect()
    })
}

/// Each register's 32 words, holding these values of `bits` each.
fn fragments(layout: Layout, bits: usize, value: impl Fn(usize) -> u32) -> Vec<u32> {
    let places = places(layout);
    let mut words = vec![0; places.len() * bits / 32];
    for (index, &place) in places.iter().enumerate() {
        let (lane, bit) = (index % 32, index / 32 * bits);
        words[bit / 32 * 32 + lane] |= (value(place) & u32::MAX >> (32 - bits)) << (bit % 32);
    }
    words
}

/// Loads the registers from the words, does the instruction, and gives the first four.
fn on_registers(stand_in: &StandIn, instruction: &str, mut words: Vec<u32>) -> Vec<u32> {
    let loads = (0..words.len() / 32).map(|index| format!("ld.global.u32 %r{index}, [%own+{}];", 128 * index));
    let stores = (0..4).map(|index| format!("st.global.u32 [%own+{}], %r{index};", 128 * index));
    run(stand_in, &loads.chain([instruction.into()]).chain(stores).collect::<String>(), [1, 32], &mut words).unwrap();
    words[..128].into()
}

/// The layouts are those of CUTLASS's `mma_traits_sm80.hpp`, whose places are m + 16k, n + 8k and m + 16n.
#[test]
fn matrix_products_have_cutes_layouts() {
    const SUMS: Layout = &[(4, 32), (8, 1), (2, 16), (2, 8)];
    const HALVES: [Layout; 2] = [&[(4, 32), (8, 1), (2, 16), (2, 8), (2, 128)], &[(4, 16), (8, 1), (2, 8), (2, 64)]];
    const BYTES: [Layout; 2] = [&[(4, 64), (8, 1), (4, 16), (2, 8), (2, 256)], &[(4, 32), (8, 1), (4, 8), (2, 128)]];
    let stand_in = stand_in!();
    for (depth, types) in
        [(16, "f16.f16"), (8, "f16.f16"), (16, "bf16.bf16"), (32, "s8.s8"), (32, "u8.s8"), (16, "s8.s8")]
    {
        let (bits, layouts, sums) = if types.ends_with('8') { (8, BYTES, "s32") } else { (16, HALVES, "f32") };
        let is_deep = depth * bits == 256;
        let [left, right] = layouts.map(|layout| &layout[..layout.len() - usize::from(!is_deep)]);
        let scattered = |place: usize| ((place as u32).wrapping_mul(2_654_435_761) >> 24) as i32;
        let a = |place| scattered(place) - if types.starts_with('u') { 0 } else { 128 };
        let b = |place| scattered(place + 1000) - 128;
        let sum = |value: i32| if bits == 8 { value as u32 } else { (value as f32).to_bits() };
        let factor = |value: i32| match (types, sum(value)) {
            ("f16.f16", bits @ 1..) => bits >> 16 & 0x8000 | ((bits & 0x7fff_ffff) - (112 << 23)) >> 13,
            ("bf16.bf16", bits) => bits >> 16,
            (_, bits) => bits,
        };
        let words = [
            fragments(SUMS, 32, |place| sum(place as i32)),
            fragments(left, bits, |place| factor(a(place))),
            fragments(right, bits, |place| factor(b(place))),
        ];
        let factors = if is_deep { "{%r4, %r5, %r6, %r7}, {%r8, %r9}" } else { "{%r4, %r5}, {%r6}" };
        let instruction = format!(
            "mma.sync.aligned.m16n8k{depth}.row.col.{sums}.{types}.{sums} {{%r0, %r1, %r2, %r3}}, {factors}, {{%r0, %r1, %r2, %r3}};"
        );
        let product = |place: usize| (0..depth).map(|k| a(place % 16 + 16 * k) * b(place / 16 + 8 * k)).sum::<i32>();
        let expected = fragments(SUMS, 32, |place| sum(place as i32 + product(place)));
        assert_eq!(on_registers(&stand_in, &instruction, words.concat()), expected, "{instruction}");
    }
}

/// The layouts are those of `copy_traits_sm75.hpp`, counted in 16-bit values. Lane i points at values 8i to 8i + 7.
#[test]
fn loaded_matrices_have_cutes_layouts() {
    const ROWS: Layout = &[(32, 8), (8, 1)];
    const PLAIN: Layout = &[(32, 2), (2, 1), (4, 64)];
    const TRANSPOSED: Layout = &[(4, 16), (8, 1), (2, 8), (4, 64)];
    let stand_in = stand_in!();
    for (modifier, layout) in [("", PLAIN), (".trans", TRANSPOSED)] {
        let instruction = format!(
            "mad.lo.s32 %here, %thread, 12, %here; st.shared.v4.u32 [%here], {{%r0, %r1, %r2, %r3}}; bar.warp.sync -1;
            ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{%r0, %r1, %r2, %r3}}, [%here];"
        );
        let [given, expected] = [ROWS, layout].map(|layout| fragments(layout, 16, |place| place as u32));
        assert_eq!(on_registers(&stand_in, &instruction, given), expected, "{modifier}");
    }
}
