//! Every key of every kind of device reaches a daemon that starts with it.

use khv_board_tests::{Board, Kind};
use khv_options::{Form, KINDS};
use toml::{Table, Value};

/// Values for the keys that have no default, and some others.
const DEVICES: &str = r#"
[[disk]]
path = "a.img"
format = "raw"
read_only = true
direct = false
queues = 2
engine = "io_uring"
serial = "--two words"
block_size = "4K"
physical_block_size = 4096
write_cache = false
discard = "off"
bps = "50 MiB/s"
iops = "10k"
lock_timeout = "1s"
slot = 9
cpu = [0]
rt_priority = 5
poll = "50us"
lock_memory = true
sandbox = true
log_level = "info"
[[net]]
tap = "tap0"
bridge = "br0"
mac = "02:00:00:00:00:01"
mtu = 1400
queues = 2
rx_rate = "100mbit"
tx_rate = "off"
rx_packet_rate = "50k"
tx_packet_rate = 1000
[vsock]
uds_path = "web.vsock"
guest_cid = 7
peer = ["8=db.vsock"]
max_connections = 64
buffer_size = "64K"
[console]
backlog = "64K"
pty = true
port = ["agent", "log=log.sock"]
size = "80x24"
[uart]
backlog = "4K"
[rng]
rate = "64K"
[[disk]]
path = "top.qcow2"
format = "qcow2"
backing = "a.img"
data_file = "top.data"
allow_unlocked = true
[[net]]
user = true
host_loopback = true
passt_arg = "--no-dhcpv6"
[[net]]
switch = "lan"
any_mac = true
[balloon]
size = "16M"
auto = false
headroom = "4M"
deflate_on_oom = true
stats_interval = "1s"
[[share]]
path = "folder"
tag = "files"
mount = "/data"
read_only = true
cache = "never"
[[vhost_user]]
path = "net.sock"
type = "net"
queues = 2
config_size = 10
mac = "02:00:00:00:00:02"
[[vhost_user]]
path = "fs.sock"
type = "fs"
tag = "more"
[cloud_init]
path = "user-data"
host_name = "www"
instance_id = "second"
"#;

/// `DEVICES`, with each key that it lacks set to its default.
fn devices() -> Table {
    let mut file: Table = DEVICES.parse().unwrap();
    let has = |table: &Value, key: &str| table.get(key).is_some();
    let first_disk = file["disk"][0].clone();
    for kind in &KINDS {
        let tables = match file.get_mut(kind.table).expect(kind.table) {
            Value::Array(tables) => &mut tables[..],
            table => std::slice::from_mut(table),
        };
        for key in kind.keys().all() {
            let is_common = KINDS.iter().all(|it| it.keys().get(&key.name).is_some());
            if tables.iter().any(|it| has(it, &key.name))
                || is_common && has(&first_disk, &key.name)
            {
                continue;
            }
            let value = match key.flag.get_default_values() {
                [default] => Value::from(default.to_str().unwrap()),
                _ if key.form() == Form::Truth => Value::from(false),
                _ => panic!("give {} of [{}] a value in DEVICES", key.name, kind.table),
            };
            tables[0]
                .as_table_mut()
                .unwrap()
                .insert(key.name.clone(), value);
        }
    }
    file
}

#[test]
fn the_daemons_start_with_every_key_of_a_guests_file() {
    let board = Board::builder()
        .packages(&["qemu-utils", "virtiofsd", "passt"])
        .shared()
        .with_guests(Kind::Vm, "64M");
    board.sh(
        "truncate -s 1M a.img; ip link add br0 type bridge; mkdir folder
              echo '#cloud-config' >user-data
              qemu-img create -qf qcow2 -o data_file=top.data -b a.img -F raw top.qcow2
              khv-net --socket-path net.sock --tap tap1 &
              khv-net --switch lan &
              /usr/libexec/virtiofsd --socket-path fs.sock --shared-dir folder --log-level error &
              await 'test -S fs.sock && test -S net.sock && test -S /run/khv/switches/lan/socket'",
    );
    let guest = "kernel = '/usr/share/khv/tests/probe'\nmemory = '16M'\nappend = 'probe=off'";
    board.write("web.toml", format!("{guest}\n{}", devices()));
    board.sh(&format!("khv run web.toml {}", Kind::Vm.flags()));
}
