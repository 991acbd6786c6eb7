//! `khv cluster` and `khv balloon`.

use std::time::{Duration, Instant};

use khv::config::parse_timeout;
use khv::{Board, Error, ErrorKind, Name, Result, SlotKind};
use khv_client::control::{self, BalloonSizes};
use khv_client::{DeviceType, paths};
use khv_units::{Size, Time, parse_size};

use super::output::{self, DONE, Outcome, Table, or_dash};
use super::target::Target;

#[derive(clap::Subcommand)]
pub enum Cluster {
    /// Set memory of the pool aside for VM guests
    Create {
        name: Name,
        /// A multiple of 2 MiB; it may come from several ranges of the pool
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        memory: u64,
    },
    /// Return the memory of a cluster that has no guest to the pool
    Destroy { name: Name },
    /// List the clusters
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Cluster {
    pub fn run(self) -> Outcome {
        let board = Board::open()?;
        match self {
            Self::Create { name, memory } => board.create_cluster(&name, memory).and(DONE),
            Self::Destroy { name } => board.destroy_cluster(&name).and(DONE),
            Self::List { json: true } => output::json(&board.clusters()?),
            Self::List { json: false } => list(&board),
        }
    }
}

fn list(board: &Board) -> Outcome {
    let mut table = Table::new(&[
        "CLUSTER",
        "MEMORY",
        "HYPERVISOR",
        "FREE",
        "UNPROMISED",
        "GUESTS",
        "RANGES",
    ]);
    for cluster in board.clusters()? {
        let ranges: Vec<_> = cluster
            .ranges
            .iter()
            .map(|it| format!("{} at {:#x}", Size(it.size), it.base))
            .collect();
        table.row(&[
            &cluster.name,
            &Size(cluster.memory),
            &Size(cluster.hypervisor),
            &Size(cluster.free),
            &Size(cluster.unpromised),
            &or_dash(
                cluster
                    .guests
                    .iter()
                    .map(u32::to_string)
                    .reduce(|all, next| all + "," + &next),
            ),
            &ranges.join(", "),
        ]);
    }
    output::print(table.render())
}

#[derive(clap::Args)]
pub struct Balloon {
    #[command(flatten)]
    target: Target,
    /// The memory that the guest is to have, or auto; without it, its figures are printed
    size: Option<String>,
    /// How long to wait for a running guest to reach the size; 0 does not wait
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_timeout)]
    timeout: Duration,
}

impl Balloon {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        let number = guest.number();
        guest.await_daemons(&board)?;
        let mut slots = guest.slots()?.into_iter();
        let Some(slot) = slots.find(|slot| slot.kind == SlotKind::Virtio(DeviceType::BALLOON))
        else {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("guest {number} has no balloon"),
            )
            .remedy(match guest.backing() {
                Some(_) => format!("run `khv-balloon --guest {number} &`"),
                None => "only a VM guest, created with --cluster, can have one".into(),
            }));
        };
        let path = paths::control_socket(number, slot.slot);
        let figures = || -> Result<BalloonSizes> {
            Ok(serde_json::from_value(control::stats(&path)?.device)?)
        };
        let bytes = |figure: Option<u64>| or_dash(figure.map(Size));
        let Some(size) = &self.size else {
            let (now, mut table) = (figures()?, Table::default());
            let figures = [
                now.size,
                now.target,
                now.minimum,
                now.maximum,
                now.allowance,
                now.held,
            ];
            for (name, figure) in ["size", "target", "minimum", "maximum", "allowance", "held"]
                .iter()
                .zip(figures)
            {
                table.row(&[name, &bytes(figure)]);
            }
            return output::print(table.render());
        };

        control::set(&path, &[("size", size)])?;
        let began = Instant::now();
        while parse_size(size).is_ok() && !self.timeout.is_zero() && guest.state()?.is_active() {
            let now = figures()?;
            if now.size == now.target {
                break;
            } else if began.elapsed() > self.timeout {
                let [size, target] = [now.size, now.target].map(bytes);
                return Err(Error::new(ErrorKind::TimedOut, format!("guest {number} has {size}, not {target}, after {}", Time(self.timeout)))
                    .remedy("the target stands; see that it has the virtio_balloon driver, and memory to spare"));
            }
            guest.changed(Some(Duration::from_millis(50)));
        }
        DONE
    }
}
