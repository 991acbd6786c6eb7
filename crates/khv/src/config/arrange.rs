//! What `khv` decides for a guest's devices: their slots, serials, tags and addresses.

use std::path::Path;

use khv_abi::MAX_SLOTS;
use khv_client::{DeviceType, Error, ErrorKind, GuestRef, Result};
use khv_options::library::disk::SERIAL_LEN;
use khv_options::library::net::Macvtap;
use khv_options::{KINDS, attach, balloon, disk, net, vsock};

use super::device::Device;
use super::model::Config;

impl Config {
    /// Gives each device the slot that it asks for, or else the first free one, and whatever else
    /// depends on the other devices or on the guest. Call it again after any change.
    pub fn arrange(&mut self) -> Result<()> {
        self.devices
            .iter_mut()
            .try_for_each(Device::forget_derived)?;
        self.add_balloon()?;
        if self.devices.len() > MAX_SLOTS {
            let problem = format!(
                "it has {} devices, with its console, and a guest has {MAX_SLOTS} slots",
                self.devices.len()
            );
            return Err(Error::new(ErrorKind::Exhausted, problem).remedy("remove some"));
        }
        self.devices
            .sort_by_key(|device| KINDS.iter().position(|kind| kind == device.kind));
        let asked = |device: &Device| device.any_options().flags().slot;
        let taken: Vec<u32> = self.devices.iter().filter_map(asked).collect();
        let mut free = (0..).filter(|slot| !taken.contains(slot));
        for device in &mut self.devices {
            device.slot = asked(device).or_else(|| free.next()).unwrap_or_default();
        }
        self.choose_serials()?;
        self.choose_tags()?;
        self.choose_host_name()?;
        self.choose_addresses()
    }

    /// Arranges it for the guest that has been created. One that has no name is known by its number.
    pub(crate) fn place(&mut self, number: u32) -> Result<()> {
        if self.spec.name.is_some() {
            return Ok(());
        }
        self.spec.number.get_or_insert(number);
        self.arrange()
    }

    /// A guest with less than all its memory assured could not grow without a balloon.
    fn add_balloon(&mut self) -> Result<()> {
        if self.spec.assured() >= self.spec.memory {
            return Ok(());
        }
        let is_balloon = |device: &Device| device.options::<balloon::Options>().is_some();
        if !self.devices.iter().any(is_balloon) {
            self.devices.push(Device::simple("balloon", None)?);
        }
        let undecided = |it: &&mut Device| {
            is_balloon(it) && it.given("auto").is_empty() && it.given("size").is_empty()
        };
        self.devices
            .iter_mut()
            .filter(undecided)
            .try_for_each(|it| it.derive("auto", "on"))
    }

    /// Gives each of several disks a serial of its own, and so a link of its own in the guest's
    /// `/dev/disk/by-id`. The first disk with a file's name keeps that, as an fstab may have it.
    fn choose_serials(&mut self) -> Result<()> {
        let disks = self
            .devices
            .iter()
            .filter_map(Device::options::<disk::Options>)
            .filter(|it| it.cloud_init.is_none());
        if disks.clone().count() < 2 {
            return Ok(());
        }
        let mut taken: Vec<Vec<u8>> = disks
            .filter_map(|it| it.config.serial.clone())
            .map(Vec::from)
            .collect();
        let mut clashing = Vec::new();
        for device in &mut self.devices {
            let Some(disk) = device
                .options::<disk::Options>()
                .filter(|it| it.config.serial.is_none() && it.cloud_init.is_none())
            else {
                continue;
            };
            let (name, usual) = (
                file_name(&disk.path).to_owned(),
                usual_serial(disk).to_vec(),
            );
            if taken.contains(&usual) {
                clashing.push((device, name));
                continue;
            }
            // Even this is passed on, so that it does not depend on which daemon starts first.
            str::from_utf8(&usual)
                .into_iter()
                .try_for_each(|it| device.derive("serial", it))?;
            taken.push(usual);
        }
        for (device, name) in clashing {
            let mut serials = (device.slot..).map(|number| {
                let suffix = format!("-{number}");
                name[..name.floor_char_boundary(SERIAL_LEN - suffix.len())].to_owned() + &suffix
            });
            let serial = serials
                .find(|it| !taken.contains(&it.clone().into()))
                .unwrap_or_default();
            device.derive("serial", &serial)?;
            taken.push(serial.into());
        }
        Ok(())
    }

    /// Under systemd, the daemon could not look the guest's name up.
    fn choose_host_name(&mut self) -> Result<()> {
        let lacks_one =
            |it: &&mut Device| it.kind.table == "cloud_init" && it.given("host_name").is_empty();
        match (self.devices.iter_mut().find(lacks_one), &self.spec.name) {
            (Some(seed), Some(name)) => seed.derive("host_name", name),
            _ => Ok(()),
        }
    }

    fn choose_tags(&mut self) -> Result<()> {
        let is_share = |it: &&mut Device| {
            it.options()
                .is_some_and(|it: &attach::Options| it.share.is_some())
        };
        for (count, share) in (1..).zip(self.devices.iter_mut().filter(is_share)) {
            if count > 1 && share.given("tag").is_empty() {
                share.derive("tag", format!("share{count}"))?;
            }
        }
        // Both become part of one word of the kernel's command line.
        let splits = |c: char| c.is_whitespace() || c.is_control() || ":\"".contains(c);
        match self
            .mounts()
            .flat_map(|(tag, mount)| [tag.into(), mount])
            .find(|it| it.contains(splits))
        {
            Some(text) => Err(Error::invalid(format!(
                "a share's {text:?} must be one word, with no space, colon or quote"
            ))),
            None => Ok(()),
        }
    }

    /// Addresses come from the number that the guest is given, or else from its name. The number
    /// that it merely gets, and its devices' slots, change from one start to the next.
    fn choose_addresses(&mut self) -> Result<()> {
        let Some(guest) =
            (self.spec.number.map(GuestRef::Number)).or(self.spec.name.clone().map(GuestRef::Name))
        else {
            return Ok(());
        };
        let mut seen = Vec::new();
        for device in &mut self.devices {
            let is_net = device.options::<net::Options>().is_some()
                || device
                    .options()
                    .is_some_and(|it: &attach::Options| it.kind == Some(DeviceType::NET));
            if is_net {
                let identity = device.any_options().identity();
                let earlier = seen.iter().filter(|it| **it == identity).count();
                if device.given("mac").is_empty() {
                    // A macvtap takes frames for its own address only.
                    let macvtap = device.given("tap").first().and_then(|it| Macvtap::find(it));
                    let usual = || net::default_mac(&identity, &guest, earlier);
                    device.derive("mac", macvtap.map_or_else(usual, |it| it.address))?;
                }
                seen.push(identity);
            } else if device
                .options()
                .is_some_and(|it: &vsock::Options| it.config.guest_cid.is_none())
            {
                device.derive("guest_cid", vsock::default_cid(&guest))?;
            }
        }
        Ok(())
    }
}

impl Device {
    /// The serial that a disk gets in place of its file's name, which another disk has.
    pub fn changed_serial(&self) -> Option<&str> {
        let disk = self
            .options::<disk::Options>()
            .filter(|_| self.given("serial").is_empty())?;
        disk.config
            .serial
            .as_deref()
            .filter(|it| it.as_bytes() != usual_serial(disk))
    }
}

fn file_name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// What `khv-blk` takes when it is given no serial.
fn usual_serial(disk: &disk::Options) -> &[u8] {
    let name = file_name(&disk.path).as_bytes();
    &name[..name.len().min(SERIAL_LEN)]
}
