//! Random requests in random descriptor layouts, against a disk that is a vector of bytes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use khv_rig::{Base, Options};

use crate::driver::*;
use crate::site::{Kind, Site, noise};

const SECTORS: u64 = 1024;

#[derive(Clone, Debug)]
enum Step {
    Read,
    Write(u64),
    Zero(u32),
    Discard,
    Flush,
    Kill,
}

fn shape() -> impl Strategy<Value = Shape> {
    // Linux's own layout is among them: the header apart, and data in whole sectors.
    let cuts = |lead| {
        let aligned = (0..64u32).prop_map(move |sector| lead + sector * 512);
        prop_oneof![
            vec(aligned, 0..6),
            vec(1..40u32, 0..3),
            vec(1..20_000u32, 0..6)
        ]
    };
    let misalignment = prop_oneof![3 => Just(0), 1 => Just(512), 1 => 0..4096u64];
    (cuts(16), cuts(0), misalignment, any::<bool>()).prop_map(
        |(readable_cuts, writable_cuts, misalignment, indirect)| Shape {
            readable_cuts,
            writable_cuts,
            misalignment,
            indirect,
        },
    )
}

fn steps() -> impl Strategy<Value = Vec<(Step, u64, u64, usize, Shape)>> {
    let step = prop_oneof![
        15 => Just(Step::Read),
        15 => any::<u64>().prop_map(Step::Write),
        5 => (0..=UNMAP).prop_map(Step::Zero),
        5 => Just(Step::Discard),
        2 => Just(Step::Flush),
        1 => Just(Step::Kill),
    ];
    vec(
        (
            step,
            0..SECTORS + 8,
            prop_oneof![0..20u64, 0..400u64],
            0..2usize,
            shape(),
        ),
        1..80,
    )
}

fn agrees_with_the_model(kind: Kind) {
    let config = Config {
        cases: 8,
        rng_seed: RngSeed::Fixed(kind as u64),
        max_shrink_iters: 200,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&steps(), |steps| {
        let mut model = noise(0, SECTORS as usize * 512);
        let site = Site::holding(kind, &model);
        let mut daemon = site.start(&["--queues", "2"]);
        let mut driver = Driver::with(
            &site.socket,
            Options {
                queues: 2,
                ..options()
            },
        );
        for (step, sector, sectors, queue, shape) in steps {
            (driver.queue, driver.shape) = (queue, shape);
            let len = sectors as usize * 512;
            let target = model.get_mut(sector as usize * 512..sector as usize * 512 + len);
            let status = if target.is_some() { OK } else { IOERR };
            match step {
                Step::Read => assert!(
                    driver.read(sector, len) == target.map(|bytes| bytes.to_vec()).ok_or(IOERR)
                ),
                Step::Write(seed) => {
                    let data = noise(seed, len);
                    assert_eq!(driver.write(sector, &data), status);
                    target
                        .into_iter()
                        .for_each(|bytes| bytes.copy_from_slice(&data));
                }
                Step::Zero(flags) => {
                    assert_eq!(
                        driver.command(&range(WRITE_ZEROES, sector, sectors as u32, flags)),
                        status
                    );
                    target.into_iter().for_each(|bytes| bytes.fill(0));
                }
                Step::Discard => {
                    assert_eq!(
                        driver.command(&range(DISCARD, sector, sectors as u32, 0)),
                        status
                    );
                    // Each sector is now zeros, or as it was.
                    if let Some(bytes) = target {
                        let now = driver.read(sector, len).unwrap();
                        let mut pairs = now.chunks(512).zip(bytes.chunks(512));
                        assert!(pairs.all(|(now, old)| now == old || now == [0; 512]));
                        bytes.copy_from_slice(&now);
                    }
                }
                Step::Flush => assert_eq!(driver.flush(), OK),
                Step::Kill => {
                    daemon.kill();
                    daemon = site.start(&["--queues", "2"]);
                    driver.frontend.reconnect(&site.socket, Base::Available);
                }
            }
        }
        driver.assert_holds(0, &model);
        assert!(daemon.terminate().success());
        assert_same(&site.contents(), &model);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn raw_disks_agree_with_the_model() {
    Kind::RAW.into_iter().for_each(agrees_with_the_model);
}

#[test]
fn qcow2_disks_agree_with_the_model() {
    Kind::all()
        .filter(|kind| kind.is_qcow2())
        .for_each(agrees_with_the_model);
}
