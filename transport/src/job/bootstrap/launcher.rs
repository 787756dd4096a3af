//! What the launchers put in the environment.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::rendezvous::Master;
use super::{Bootstrap, MAX_RANKS, Service};
use crate::error::{Error, ErrorKind, Result};

/// The names of one launcher's variables.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this host.
    local_size: Option<&'static str>,
    /// The variables that distinguish one of the launcher's jobs from another.
    identity: &'static [&'static str],
}

/// Innermost first: srun often starts torchrun or mpirun, and its variables are inherited.
static LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: Some("LOCAL_WORLD_SIZE"),
        identity: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        identity: &["PMIX_NAMESPACE"],
    },
    Launcher {
        name: "mpirun",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: Some("MPI_LOCALNRANKS"),
        identity: &["SLURM_JOB_ID"],
    },
    Launcher { size: "SLURM_STEP_NUM_TASKS", ..SRUN },
    SRUN,
];

const SRUN: Launcher = Launcher {
    name: "srun",
    rank: "SLURM_PROCID",
    size: "SLURM_NTASKS",
    local_size: None,
    identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// Slurm numbers its own steps, such as the shell that salloc opens, from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Reads the rank, the size and the way to exchange addresses from the environment.
pub(super) fn detect(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Bootstrap> {
    let variables = Variables(lookup);
    let Some(launcher) = variables.launcher()? else {
        return Ok(Bootstrap { rank: 0, size: 1, launcher: "none", service: Service::Alone });
    };
    let size = variables.number(launcher.size, 1..=MAX_RANKS)?;
    let rank = variables
        .number(launcher.rank, 0..=size - 1)
        .map_err(|error| bad(format_args!("{error}, as {} is {size}", launcher.size)))?;
    // The PMIx variables that torchrun's workers inherit belong to torchrun itself.
    let has_pmix =
        launcher.name != "torchrun" && variables.get("PMIX_RANK") == Some(rank.to_string());
    let service = match size {
        1 => Service::Alone,
        _ if has_pmix => Service::Pmix { otherwise: variables.master(launcher, size).ok() },
        _ => Service::Master(variables.master(launcher, size)?),
    };
    Ok(Bootstrap { rank, size, launcher: launcher.name, service })
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn number(&self, name: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let text = self.get(name).unwrap_or_default();
        text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (min, max) = range.into_inner();
            bad(format_args!("{name} is {text:?}: it must be a whole number from {min} to {max}"))
        })
    }

    /// A batch script and salloc's shell have a task count too, but are one process.
    fn is_outside_a_step(&self) -> bool {
        let step = self.get("SLURM_STEP_ID").map(|step| step.parse::<u32>());
        match step {
            Some(step) => step.is_ok_and(|step| step >= FIRST_SPECIAL_STEP),
            None => self.has("SLURM_JOB_ID") && !self.has("SLURM_STEP_NUM_TASKS"),
        }
    }

    /// `srun --mpi=pmi2` sets MPICH's rank and size too, to its own. MPICH's mpirun also starts its
    /// proxies with srun, but adds a variable that srun does not.
    fn is_pmi_from_srun(&self) -> bool {
        let tasks = self.get("SLURM_STEP_NUM_TASKS").or_else(|| self.get("SLURM_NTASKS"));
        !self.has("MPI_LOCALNRANKS")
            && (self.get("PMI_RANK"), self.get("PMI_SIZE")) == (self.get("SLURM_PROCID"), tasks)
    }

    fn launcher(&self) -> Result<Option<&'static Launcher>> {
        let is_srun_possible = !self.is_outside_a_step();
        let is_pmi_from_srun = is_srun_possible && self.is_pmi_from_srun();
        let possible = LAUNCHERS.iter().filter(|it| match it.rank {
            "SLURM_PROCID" => is_srun_possible,
            "PMI_RANK" => !is_pmi_from_srun,
            _ => true,
        });
        // Scripts for srun often export WORLD_SIZE alone, so a whole pair outranks half of one.
        if let Some(found) = possible.clone().find(|it| self.has(it.rank) && self.has(it.size)) {
            return Ok(Some(found));
        }
        for Launcher { name, rank, size, .. } in possible.rev() {
            let (set, unset) = if self.has(rank) { (rank, size) } else { (size, rank) };
            if self.has(set) {
                return Err(bad(format_args!(
                    "{set} is set but {unset} is not: set both, as {name} does, or neither"
                )));
            }
        }
        if self.has("PMIX_RANK") {
            return Err(bad(
                "PMIX_RANK is set by a launcher that gives no size: set PMI_RANK and PMI_SIZE too",
            ));
        }
        Ok(None)
    }

    fn master(&self, launcher: &Launcher, size: usize) -> Result<Master> {
        if let Some(unset) = ["MASTER_ADDR", "MASTER_PORT"].into_iter().find(|name| !self.has(name))
        {
            let or_pmix = if launcher.name == "srun" { ", or use `srun --mpi=pmix`" } else { "" };
            return Err(bad(format_args!(
                "{unset} is not set, and {size} ranks without PMIx need it to meet: set MASTER_ADDR \
                 to rank 0's host and MASTER_PORT to a port there{or_pmix}"
            )));
        }
        let count = |name| self.get(name)?.parse::<usize>().ok();
        let identity = launcher.identity.iter().map(|name| self.get(name).unwrap_or_default());
        Ok(Master {
            host: self.get("MASTER_ADDR").unwrap_or_default(),
            port: self.number("MASTER_PORT", 1..=u16::MAX.into())? as u16,
            identity: identity.collect::<Vec<_>>().join("/"),
            // A script under srun may export another launcher's rank and size, and no more.
            spans_hosts: match launcher.local_size.and_then(count) {
                Some(local) => local < size,
                None => count("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes > 1),
            },
        })
    }
}

fn bad(message: impl Display) -> Error {
    Error::new(ErrorKind::Environment, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MASTER: &str = "MASTER_ADDR=node0 MASTER_PORT=29500";

    fn find(line: &str) -> Result<Bootstrap> {
        let mut pairs: Vec<_> = line.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        pairs.reverse();
        Bootstrap::from_variables(|name| {
            pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        })
    }

    #[test]
    fn the_innermost_launcher_sets_the_rank() {
        let srun =
            "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=2";
        let mpirun = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4";
        for (line, expected) in [
            (String::new(), ("none", 0, 1)),
            ("RANK= WORLD_SIZE=".into(), ("none", 0, 1)),
            ("SLURM_PROCID=2 SLURM_NTASKS=3".into(), ("srun", 2, 3)),
            ("PMI_RANK=0 PMI_SIZE=5".into(), ("mpirun", 0, 5)),
            (srun.into(), ("srun", 1, 2)),
            (format!("{srun} WORLD_SIZE=2"), ("srun", 1, 2)),
            (format!("{srun} PMI_RANK=1 PMI_SIZE=2"), ("srun", 1, 2)),
            (format!("{srun} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1"), ("mpirun", 1, 2)),
            (format!("{srun} PMI_RANK=5 PMI_SIZE=8"), ("mpirun", 5, 8)),
            (format!("{srun} {mpirun}"), ("mpirun", 3, 4)),
            (format!("{srun} {mpirun} RANK=7 WORLD_SIZE=8"), ("torchrun", 7, 8)),
            ("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8".into(), ("none", 0, 1)),
            ("SLURM_JOB_ID=9 SLURM_NTASKS=8".into(), ("none", 0, 1)),
            ("SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=8".into(), ("none", 0, 1)),
        ] {
            let found = find(&format!("{MASTER} {line}")).unwrap();
            assert_eq!((found.launcher(), found.rank(), found.size()), expected, "{line}");
        }
    }

    #[test]
    fn pmix_serves_only_the_launcher_that_offers_it() {
        let service = |line: &str| find(line).unwrap().service;
        for line in
            ["OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "SLURM_PROCID=1 SLURM_NTASKS=2"]
        {
            assert!(matches!(
                service(&format!("{line} PMIX_RANK=1")),
                Service::Pmix { otherwise: None }
            ));
        }
        assert!(matches!(service("RANK=0 WORLD_SIZE=1"), Service::Alone));
        let inherited = service(&format!("{MASTER} RANK=1 WORLD_SIZE=2 PMIX_RANK=1"));
        assert!(matches!(inherited, Service::Master(Master { spans_hosts: false, .. })));
        let wide = service(&format!("{MASTER} RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1"));
        assert!(matches!(wide, Service::Master(Master { spans_hosts: true, .. })));
    }

    #[test]
    fn a_step_on_two_nodes_spans_hosts_unless_an_inner_launcher_says_otherwise() {
        let step = "SLURM_JOB_ID=9 SLURM_STEP_ID=3 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";
        for (line, expected) in [
            ("SLURM_STEP_NUM_NODES=2 PMI_RANK=0 PMI_SIZE=2", (true, "9/3")),
            ("SLURM_STEP_NUM_NODES=1 PMI_RANK=0 PMI_SIZE=2", (false, "9/3")),
            ("SLURM_STEP_NUM_NODES=2 RANK=0 WORLD_SIZE=2", (true, "")),
            ("SLURM_STEP_NUM_NODES=2 RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", (false, "")),
        ] {
            let Service::Master(master) = find(&format!("{MASTER} {step} {line}")).unwrap().service
            else {
                panic!("{line}: the ranks do not meet at MASTER_ADDR");
            };
            assert_eq!((master.spans_hosts, &*master.identity), expected, "{line}");
        }
    }

    #[test]
    fn half_set_and_nonsensical_values_are_named() {
        for (line, phrase) in [
            ("RANK=0", "RANK is set but WORLD_SIZE is not"),
            ("WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"),
            ("SLURM_PROCID=1", "SLURM_PROCID is set but SLURM_NTASKS is not"),
            ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK is not"),
            ("PMIX_RANK=0", "gives no size"),
            ("RANK=2 WORLD_SIZE=2", "from 0 to 1, as WORLD_SIZE is 2"),
            ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""),
            ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE is \"two\""),
            ("RANK=0 WORLD_SIZE=99999999999999999999", "from 1 to 65536"),
            ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT is not set"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65536", "from 1 to 65535"),
            ("SLURM_PROCID=0 SLURM_NTASKS=2", "srun --mpi=pmix"),
        ] {
            let error = find(line).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Environment);
            assert!(error.to_string().contains(phrase), "{line}: {error}");
        }
    }
}
