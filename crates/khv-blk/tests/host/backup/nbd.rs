//! The export, read by libnbd's and QEMU's tools.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use khv_backup::{Export, ExportReport};
use khv_client::Result;
use khv_rig::sh;

use super::vault::*;
use crate::driver::*;
use crate::site::{Kind, MIB, Site, assert_mentions};

struct Served {
    report: ExportReport,
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<Result<()>>,
}

fn socket(site: &Site) -> PathBuf {
    site.socket.with_extension("nbd")
}

impl Served {
    fn start(sites: &[&Site]) -> Self {
        let sockets = Vec::from_iter(sites.iter().map(|it| &it.socket));
        let export = Export::start(&sockets, &socket(sites[0]), sites[0].folder.path()).unwrap();
        let is_over = Arc::new(AtomicBool::new(false));
        Self {
            report: export.report().clone(),
            is_over: is_over.clone(),
            thread: thread::spawn(move || export.serve(|| is_over.load(Relaxed))),
        }
    }

    /// As a word for the shell.
    fn uri(&self, export: &str) -> String {
        format!(
            "'nbd+unix:///{export}?socket={}'",
            self.report.socket.display()
        )
    }

    /// What `copier` reads from the URI and writes to `copy.img`.
    fn copy(&self, site: &Site, copier: &str, export: &str) -> Vec<u8> {
        site.run(&format!("{copier} {} copy.img", self.uri(export)));
        std::fs::read(site.path("copy.img")).unwrap()
    }

    /// The clusters whose state in a context is `wanted`.
    fn clusters(&self, context: &str, wanted: u64) -> Vec<u64> {
        let map = sh(&format!("nbdinfo --map={context} {}", self.uri("")));
        let extents = map.lines().filter_map(|line| {
            let mut numbers = line.split_whitespace().map(|it| it.parse::<u64>().unwrap());
            let [start, len, state] = [(); 3].map(|()| numbers.next().unwrap());
            (state == wanted).then_some(start / CLUSTER..(start + len).div_ceil(CLUSTER))
        });
        extents.flatten().collect()
    }

    fn end(self) {
        self.is_over.store(true, Relaxed);
        self.thread.join().unwrap().unwrap();
        assert!(!self.report.socket.exists());
    }
}

#[test]
fn nbdcopy_and_qemu_img_read_the_instant_and_nbdinfo_maps_its_data_and_its_changes() {
    for kind in [Kind::UringDirect, Kind::Qcow2] {
        let mut disk = Running::on(Site::empty(kind, 4 * MIB), vec![0; 4 * MIB as usize]);
        let write = |disk: &mut Running, clusters: &[u64]| {
            (clusters.iter()).for_each(|it| disk.write(it * CLUSTER, CLUSTER));
        };
        write(&mut disk, &[1, 2, 40]);
        let first = Served::start(&[&disk.site]);
        let since_first = format!("qemu:dirty-bitmap:{}", first.report.name);
        assert!(first.report.disks[0].bitmaps.is_empty());
        write(&mut disk, &[2, 9]);
        first.end();
        write(&mut disk, &[63]);

        let (second, before) = (Served::start(&[&disk.site]), disk.model.clone());
        write(&mut disk, &[1, 20]);
        assert_eq!(disk.driver.command(&range(DISCARD, 40 * 128, 256, 0)), OK);
        for copier in [
            "nbdcopy",
            "nbdcopy --no-extents --request-size=4194304",
            "qemu-img convert -O raw",
        ] {
            assert_same(&second.copy(&disk.site, copier, ""), &before);
        }
        assert_eq!(second.clusters("base:allocation", 0), [1, 2, 9, 40, 63]);
        assert_eq!(second.clusters("base:allocation", 3).len(), 59);
        assert_eq!(second.clusters(&since_first, 1), [2, 9, 63]);
        second.end();
    }
}

#[test]
fn each_disk_is_a_private_read_only_export_that_must_be_named() {
    let disks = [MIB, 2 * MIB].map(|size| Running::new(Kind::Mmap, size));
    let site = &disks[0].site;
    drop(std::os::unix::net::UnixListener::bind(socket(site)).unwrap());
    let served = Served::start(&[site, &disks[1].site]);
    assert_eq!(socket(site).metadata().unwrap().mode() & 0o777, 0o600);
    let list = sh(&format!("nbdinfo --list {}", served.uri("")));
    assert_mentions(
        &list,
        &["export=\"disk\"", "export=\"disk-2\"", "is_read_only: true"],
    );
    assert_same(&served.copy(site, "nbdcopy", "disk-2"), &disks[1].model);

    let unnamed = site.try_run(&format!("qemu-img info {}", served.uri("")));
    assert_mentions(&String::from_utf8_lossy(&unnamed.stderr), &["disk, disk-2"]);
    let uri = served.uri("disk");
    assert!(
        !site
            .try_run(&format!("nbdcopy copy.img {uri}"))
            .status
            .success()
    );
    let dump = sh(&format!("qemu-io -r -f raw -c 'read -v 1021 5' {uri}"));
    let bytes = Vec::from_iter(
        disks[0].model[1021..][..5]
            .iter()
            .map(|it| format!("{it:02x}")),
    );
    assert_mentions(&dump, &[&bytes.join(" ")]);
    served.end();
}

#[test]
fn a_killed_daemon_ends_the_export_and_its_successor_offers_no_old_bitmap() {
    let mut disk = Running::new(Kind::Sync, MIB);
    let served = Served::start(&[&disk.site]);
    disk.daemon.kill();
    let error = served.thread.join().unwrap().unwrap_err();
    assert_mentions(&error.to_string(), &["its daemon has ended"]);

    disk.serve_again();
    let served = Served::start(&[&disk.site]);
    let about = sh(&format!("nbdinfo {}", served.uri("")));
    assert!(
        about.contains("base:allocation") && !about.contains("dirty-bitmap"),
        "{about}"
    );
    served.end();
}
