//! The files of `packaging/`, as this machine's systemd judges them.

use khv_install_tests::{exposure, sh};
use xtask::{files, workspace};

#[test]
fn systemd_finds_no_fault_in_any_unit() {
    // KHV is not installed here, so each of its programs is replaced with one that is.
    let folder = tempfile::tempdir().unwrap();
    files::overlay(&workspace::path("packaging/systemd"), folder.path()).unwrap();
    let verdict = sh(
        folder.path(),
        r"sed -i -E 's/^(Exec\w*=[-+]*)[a-z-]+/\1true/' *.service
          systemd-analyze verify --man=no $(ls ./*.service ./*.socket ./*.target | sed s/@/@vm/) 2>&1",
    );
    assert_eq!(verdict, "");
}

#[test]
fn every_device_template_is_confined_and_scores_2_or_lower() {
    let units = workspace::path("packaging/systemd");
    let mut devices = 0;
    for path in files::list(&units).unwrap() {
        let name = path.file_name().unwrap().to_str().unwrap();
        let Some(template) = name.strip_suffix("@.service") else {
            continue;
        };
        if ["khv-guest", "khv-cluster"].contains(&template) {
            continue;
        }
        let command = format!("systemd-analyze security --offline=true ./{template}@vm.service");
        let report = sh(&units, &command);
        assert!(exposure(&report) <= 2.0, "{report}");
        devices += 1;
    }
    assert_eq!(devices, 10);
}
