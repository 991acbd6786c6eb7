//! What one device's unit runs, and all that it can reach.

use std::fmt::Display;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use khv_backing::Layer;
use khv_client::paths::{self, find_program};
use khv_client::{Context, Error, Name, Result};
use khv_options::Resource;
use khv_options::library::net::{Macvtap, SwitchRef};

use super::access::Grant;
use crate::config::Device;

/// The drop-in that makes an instance of a template serve one device.
#[derive(Debug)]
pub struct DropIn {
    /// Such as `khv-blk@web-0.service`.
    pub unit: String,
    pub text: String,
    /// What must be opened to the daemons' group for it.
    pub grants: Vec<Grant>,
}

impl DropIn {
    pub fn new(name: &Name, number: u32, device: &Device) -> Result<Self> {
        Self::with_programs(name, number, device, find_program)
    }

    fn with_programs(
        name: &Name,
        number: u32,
        device: &Device,
        find: fn(&str) -> Result<PathBuf>,
    ) -> Result<Self> {
        let (template, slot) = (device.kind.program, device.slot);
        let mut this = Self {
            unit: format!("{template}@{name}-{slot}.service"),
            text: format!(
                "# Written by khv-guest@{name}.service each time that it starts.\n\
                 [Unit]\n\
                 Description=KHV guest {name}, slot {slot}: {}\n\
                 Before=khv-guest@{name}.service\n\n\
                 [Service]\n\
                 User=khv-{number}-{slot}\n",
                device.kind.table
            ),
            grants: Vec::new(),
        };
        // These are the template's, for serving QEMU. The last clears the read-only paths too.
        for key in ["ExecStartPre", "ExecStart", "ExecStopPost", "BindPaths"] {
            this.set(key, "");
        }
        this.set("BindReadOnlyPaths", "/usr -/lib -/lib64");
        let node = paths::guest_node(number);
        this.allow(&node, true)?;
        // These go with the guest, which may be before ExecStopPost runs. That needs them too,
        // even as root, unless they are optional.
        for path in [node, paths::run_dir(number)] {
            this.set("BindPaths", format!("-{}", quote_path(&path)?));
        }

        // Inside its unit, the daemon finds some things in other places, or done already.
        let (options, mut device) = (device.any_options(), device.clone());
        let (mut extra, mut backing) = (Vec::new(), Vec::new());
        for resource in options.resources()? {
            match resource {
                Resource::Image { path, writable } => this.disk(&path, writable)?,
                Resource::Backing(layer) => backing.push(this.backing(&layer)?),
                Resource::Folder { path, writable } => {
                    this.share(&path, writable)?;
                    extra.push("--confined".into());
                }
                Resource::Listener(socket) => {
                    this.bind(paths::folder(&socket), true)?;
                    this.grant(paths::folder(&socket), "rwx");
                }
                // The folder, because its owner makes the socket anew when it restarts.
                Resource::Peer(socket) => this.bind(paths::folder(&socket), false)?,
                Resource::Backend(socket) => {
                    this.bind(paths::folder(&socket), false)?;
                    this.grant(&socket, "rw");
                }
                Resource::Tap { name, bridge, mtu } => {
                    let tap = name.clone().unwrap_or(format!("khv{number}-{slot}"));
                    let flags = [
                        bridge.map(|it| format!("--bridge={it}")),
                        mtu.map(|it| format!("--mtu={it}")),
                    ];
                    this.tap(
                        &find("khv")?,
                        &tap,
                        flags.into_iter().flatten().collect(),
                        name.is_none(),
                    )?;
                    device.set("tap", &[&tap])?;
                    device.set("bridge", &[])?;
                }
                Resource::Switch(switch) => this.switch(&switch)?,
                Resource::Network => this.passt(),
                Resource::Program(_) | Resource::Address(..) | Resource::Label(..) => {}
            }
        }
        if !device.given("backing").is_empty() {
            device.set(
                "backing",
                &Vec::from_iter(backing.iter().map(String::as_str)),
            )?;
        }
        if options.flags().rt_priority.is_some() {
            this.set("RestrictRealtime", "no");
            this.set("LimitRTPRIO", 99);
        }
        if options.flags().lock_memory {
            this.set("LimitMEMLOCK", "infinity");
        }

        let words = [device.command(number), extra].concat();
        let program = find(&words[0])?;
        if !program.starts_with("/usr") {
            this.bind(&program, false)?;
        }
        this.set("ExecStart", command(&program, &words[1..])?);
        Ok(this)
    }

    fn set(&mut self, key: &str, value: impl Display) {
        self.text += &format!("{key}={value}\n");
    }

    fn grant(&mut self, path: &Path, rights: &'static str) {
        let path = path.into();
        self.grants.push(Grant { path, rights });
    }

    /// Shows `path` to the unit, under the same name.
    fn bind(&mut self, path: &Path, writable: bool) -> Result<()> {
        let key = if writable {
            "BindPaths"
        } else {
            "BindReadOnlyPaths"
        };
        self.set(key, quote_bound(path)?);
        Ok(())
    }

    fn allow(&mut self, node: &Path, writable: bool) -> Result<()> {
        let rights = if writable { "rw" } else { "r" };
        self.set("DeviceAllow", format!("{} {rights}", quote_path(node)?));
        Ok(())
    }

    fn disk(&mut self, path: &Path, writable: bool) -> Result<()> {
        if path.metadata()?.file_type().is_block_device() {
            self.allow(&path.canonicalize()?, writable)?;
        }
        self.grant(path, if writable { "rw" } else { "r" });
        self.bind(path, writable)
    }

    /// Shows one backing file where the header above it looks for it, and returns that place. The
    /// rest of an allowed folder stays hidden. The daemon can rewrite its image's header, but
    /// `layer` has been checked against the guest's file, which it cannot.
    fn backing(&mut self, layer: &Layer) -> Result<String> {
        // The unit's root has none of the links on the way, so there `..` only goes up.
        let mut place = PathBuf::new();
        for part in layer.named.components() {
            match part {
                Component::ParentDir => drop(place.pop()),
                part => place.push(part),
            }
        }
        // Otherwise a stranger's header could have its file mounted over the daemon's program.
        if !place.canonicalize().is_ok_and(|found| found == layer.real) {
            let name = &layer.name;
            let error = Error::invalid(format!(
                "the backing file's name {name:?} has `..` after a link"
            ));
            return Err(error.remedy("give the image a plain path with `qemu-img rebase -u`"));
        }
        if layer.real.metadata()?.file_type().is_block_device() {
            self.allow(&layer.real, false)?;
        }
        self.grant(&layer.real, "r");
        let mut paths = vec![quote_bound(&layer.real)?, quote_bound(&place)?];
        paths.dedup();
        self.set("BindReadOnlyPaths", paths.join(":"));
        Ok(place.display().to_string())
    }

    /// Has root set the tap up around each run of the daemon, with these flags of `khv service tap`.
    fn tap(
        &mut self,
        khv: &Path,
        tap: &str,
        mut flags: Vec<String>,
        temporary: bool,
    ) -> Result<()> {
        let run = |flags: Vec<String>| {
            let words = [
                vec!["service".into(), "tap".into()],
                flags,
                vec!["--".into(), tap.into()],
            ];
            command(khv, &words.concat()).map(|command| format!("+{command}"))
        };
        let instance = self.unit.trim_end_matches(".service").replace('@', "/");
        flags.push(format!("--for-owner-of=/run/{instance}"));
        self.set("ExecStartPre", run(flags)?);
        let delete = temporary.then(|| "--delete".into());
        self.set("ExecStopPost", run(Vec::from_iter(delete))?);
        let Some(macvtap) = Macvtap::find(tap) else {
            return self.bind(Path::new("/dev/net/tun"), true);
        };
        self.allow(&macvtap.node, true)?;
        self.grant(&macvtap.node, "rw");
        self.bind(&macvtap.node, true)
    }

    /// The folder, because a switch that was started by hand makes its socket anew at a restart.
    fn switch(&mut self, switch: &SwitchRef) -> Result<()> {
        if let SwitchRef::Name(name) = switch {
            // So that the switch is stopped later, when the board shuts down.
            let units = format!("khv-switch@{name}.socket khv-switch@{name}.service");
            self.text += &format!("[Unit]\nAfter={units}\n[Service]\n");
        }
        self.bind(paths::folder(&switch.socket()), false)
    }

    /// passt needs the network, and confines itself further with namespaces of its own.
    fn passt(&mut self) {
        self.set("BindReadOnlyPaths", "-/etc/resolv.conf");
        self.set("IPAddressDeny", "");
        self.set("RestrictAddressFamilies", "AF_INET AF_INET6");
        self.set("RestrictNamespaces", "ipc mnt pid user uts");
        self.set(
            "SystemCallFilter",
            "@setuid mount umount2 pivot_root sethostname",
        );
        self.set("ProcSubset", "all");
    }

    /// Files that the guest makes should belong to whoever owns the folder, unless that is root.
    fn share(&mut self, folder: &Path, writable: bool) -> Result<()> {
        // virtiofsd reads its limits in /proc/sys, and tries each change of owner that the guest asks for.
        self.set("ProcSubset", "all");
        self.set("SystemCallFilter", "@chown @setuid");
        let found = folder.metadata()?;
        match found.uid() {
            0 if writable => {
                return Err(Error::invalid("it belongs to root, as whom no daemon runs")
                    .remedy("give it to the user who is to own its files, or set read_only"));
            }
            0 => {}
            owner => {
                self.set("DynamicUser", "no");
                self.set("User", owner);
                self.set("Group", found.gid());
                self.set("SupplementaryGroups", "khv");
                // It would remove the user's own, when the unit stops.
                self.set("RemoveIPC", "no");
            }
        }
        self.bind(folder, writable)
    }
}

/// A command line of a unit, in which every word stays as it is.
fn command(program: &Path, arguments: &[String]) -> Result<String> {
    let arguments = arguments.iter().map(|word| quote(&word.replace('$', "$$")));
    let words = [quote_path(program)].into_iter().chain(arguments);
    Ok(words.collect::<Result<Vec<_>>>()?.join(" "))
}

/// A path for `BindPaths` and its like.
fn quote_bound(path: &Path) -> Result<String> {
    // systemd 257 drops the quotes from such a path however they are escaped, and binds another.
    if path.to_string_lossy().contains(['"', '\''])
        || path.components().any(|part| part == Component::ParentDir)
    {
        return Err(Error::invalid(format!("a unit cannot be given {path:?}"))
            .remedy("name it by a path with no quotation mark and no .."));
    }
    quote_path(&PathBuf::from_iter(path.components()))
}

fn quote_path(path: &Path) -> Result<String> {
    let text = path.to_str().ok_or(Error::invalid("it is not UTF-8"));
    quote(text.context(|| path.display())?)
}

/// One word of a unit file, as systemd.syntax(7) has it, with no specifier in it.
fn quote(text: &str) -> Result<String> {
    // Not every setting takes the escapes for these.
    if text.contains(char::is_control) {
        return Err(
            Error::invalid(format!("{text:?} holds a control character"))
                .remedy("rename it, as a unit file cannot"),
        );
    }
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
    Ok(format!("\"{}\"", escaped.replace('%', "%%")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn first_device(folder: &Path, table: &str) -> Result<DropIn> {
        let text = format!("kernel = 'Image'\n{table}");
        let config = Config::parse(text.as_bytes(), &folder.join("web.toml")).unwrap();
        let find = |name: &str| Ok(Path::new("/usr/bin").join(name));
        DropIn::with_programs(&"web".parse()?, 3, &config.devices[0], find)
    }

    #[test]
    fn a_read_only_disk_is_shown_read_only_and_its_name_stays_text() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(r#"a %i $X\.img"#), "").unwrap();
        let table = r#"disk = { path = 'a %i $X\.img', read_only = true }"#;
        let DropIn { unit, text, grants } = first_device(folder.path(), table).unwrap();

        let folder = folder.path().display();
        assert_eq!(
            (&unit[..], grants[0].rights),
            ("khv-blk@web-0.service", "r")
        );
        for line in [
            format!(r#"BindReadOnlyPaths="{folder}/a %%i $X\\.img""#),
            format!(r#""--disk={folder}/a %%i $$X\\.img" "--read-only""#),
        ] {
            assert!(text.contains(&format!("{line}\n")), "{text}");
        }
    }

    #[test]
    fn a_disk_is_shown_the_allowed_files_of_its_chain_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let script = "mkdir bases vm; truncate -s 1M bases/v2 bases/other; ln -s v2 bases/current
            qemu-img create -qf qcow2 -b current -F raw bases/middle
            qemu-img create -qf qcow2 -b ../bases/middle -F qcow2 vm/disk";
        let mut shell = std::process::Command::new("sh");
        let made = shell.args(["-ec", script]).current_dir(&folder).status();
        assert!(made.unwrap().success());
        let disk = |backing| {
            let table = format!("[disk]\npath = 'vm/disk'\nformat = 'qcow2'\nbacking = {backing}");
            first_device(folder.path(), &table)
        };

        let refusal = disk("'bases/middle'").unwrap_err().to_string();
        assert!(refusal.contains("has not been allowed"), "{refusal}");
        let DropIn { text, grants, .. } = disk("'bases'").unwrap();
        let text = text.replace(folder.path().to_str().unwrap(), "");
        let shown: Vec<_> = text.lines().filter(|it| it.contains("/bases")).collect();
        let binds = [
            r#"BindReadOnlyPaths="/bases/middle""#,
            r#"BindReadOnlyPaths="/bases/v2":"/bases/current""#,
        ];
        assert_eq!(shown[..shown.len() - 1], binds);
        let flags = r#""--format=qcow2" "--backing=/bases/middle" "--backing=/bases/current""#;
        assert!(shown[2].ends_with(flags), "{text}");
        let granted = |(name, rights)| (folder.path().join(name), rights);
        assert_eq!(
            Vec::from_iter(grants.into_iter().map(|it| (it.path, it.rights))),
            [("vm/disk", "rw"), ("bases/middle", "r"), ("bases/v2", "r")].map(granted)
        );
    }

    #[test]
    fn a_header_cannot_have_an_allowed_file_mounted_over_another() {
        let folder = tempfile::tempdir().unwrap();
        let script = "mkdir -p vm/a/b; ln -s a/b vm/link; truncate -s 1M program vm/program
            qemu-img create -qf qcow2 -b link/../../program -F raw vm/disk";
        let mut shell = std::process::Command::new("sh");
        let made = shell.args(["-ec", script]).current_dir(&folder).status();
        assert!(made.unwrap().success());
        let table = "disk = { path = 'vm/disk', format = 'qcow2', backing = 'vm' }";
        let refusal = first_device(folder.path(), table).unwrap_err();
        assert!(refusal.to_string().contains("after a link"), "{refusal}");
    }

    #[test]
    fn a_tap_can_be_deleted_after_its_guest_has_gone() {
        let DropIn { text, .. } = first_device(Path::new("/"), "net = { bridge = 'br0' }").unwrap();
        for line in [
            r#"BindPaths=-"/dev/khv3""#,
            r#"BindPaths=-"/run/khv/3""#,
            r#""--delete" "--" "khv3-0""#,
        ] {
            assert!(text.contains(&format!("{line}\n")), "{text}");
        }
    }

    #[test]
    fn a_port_is_shown_its_own_switch_and_no_tap() {
        let DropIn { text, .. } = first_device(Path::new("/"), "net = { switch = 'lan' }").unwrap();
        assert!(
            text.contains("BindReadOnlyPaths=\"/run/khv/switches/lan\"\n"),
            "{text}"
        );
        assert!(
            !text.contains("tun") && text.contains("\"--switch=lan\""),
            "{text}"
        );
    }

    #[test]
    fn a_path_that_systemd_would_take_for_something_else_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a\nUser=root"), "").unwrap();
        let refusal = first_device(folder.path(), r#"disk = "a\nUser=root""#).unwrap_err();
        assert!(refusal.to_string().contains("control character"));
        std::fs::write(folder.path().join("ann's"), "").unwrap();
        let refusal = first_device(folder.path(), r#"disk = "ann's""#).unwrap_err();
        assert!(refusal.to_string().contains("no quotation mark"));
    }
}
