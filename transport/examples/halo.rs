//! Heat spreading over a torus, with each rank holding a band of columns.
//!
//! After each step, a rank puts its two edge columns into its neighbours' halos. At the end each
//! compares its band with a serial run, and the total heat is accumulated on rank 0.
//!
//! Without a card: `mlx5-direct emulate -- mpirun -n 4 target/debug/examples/halo`.

use mlx5_transport::job::{Job, Layout, Stride};
use zerocopy::IntoBytes;

const ROWS: usize = 24;
/// The columns of one rank. Its rows have a halo cell at each end too.
const COLUMNS: usize = 8;
const WIDTH: usize = COLUMNS + 2;
const STEPS: usize = 20;
const CELL: usize = size_of::<f64>();

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    run(Job::join()?)
}

fn run(mut job: Job) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let column = Layout::strided(CELL, &[Stride::new(ROWS, WIDTH * CELL, WIDTH * CELL)])?;
    // With two grids in turn, a neighbour that is a step ahead never writes the one being read.
    let grids = [job.allocate(ROWS * WIDTH * CELL)?, job.allocate(ROWS * WIDTH * CELL)?];

    let mut band = start(rank * COLUMNS, COLUMNS);
    for step in 0..STEPS {
        let grid = grids[step % 2];
        for (row, cells) in band.chunks(WIDTH).enumerate() {
            job.write(grid.at((row * WIDTH + 1) * CELL), cells[1..=COLUMNS].as_bytes())?;
        }
        job.put(left, grid.at(CELL), grid.at((COLUMNS + 1) * CELL), &column)?;
        job.put(right, grid.at(COLUMNS * CELL), grid.at(0), &column)?;
        job.barrier()?;
        job.read(grid.at(0), band.as_mut_bytes())?;
        band = diffuse(&band, WIDTH);
    }

    let whole = serial(size * COLUMNS);
    for (ours, all) in band.chunks(WIDTH).zip(whole.chunks(size * COLUMNS + 2)) {
        if ours[1..=COLUMNS] != all[rank * COLUMNS + 1..][..COLUMNS] {
            return Err(format!("rank {rank}'s band differs from the serial run").into());
        }
    }

    let (heat, total) = (job.allocate(CELL)?, job.allocate(CELL)?);
    job.write(heat.at(0), band.iter().sum::<f64>().as_bytes())?;
    job.accumulate(0, heat.at(0), total.at(0), &Layout::contiguous(CELL), 1.0)?;
    job.barrier()?;
    if rank == 0 {
        let (mut sum, expected) = (0.0_f64, whole.iter().sum::<f64>());
        job.read(total.at(0), sum.as_mut_bytes())?;
        if (sum - expected).abs() > 1e-9 * expected {
            return Err(format!("the total heat is {sum}, not {expected}").into());
        }
        println!(
            "{size} rank(s) match the serial run after {STEPS} steps; the total heat is {sum:.3}"
        );
    }
    Ok(job.leave()?)
}

/// The first temperatures of `columns` columns from `first` on, between halos of zeros.
fn start(first: usize, columns: usize) -> Vec<f64> {
    let row = |row: usize| {
        let cells =
            (first..first + columns).map(move |column| ((7 * row + 13 * column) % 101) as f64);
        [0.0].into_iter().chain(cells).chain([0.0])
    };
    (0..ROWS).flat_map(row).collect()
}

/// Each cell becomes the mean of its four neighbours. The new halos are zeros.
fn diffuse(old: &[f64], width: usize) -> Vec<f64> {
    let cell = |at: usize| match at % width {
        column if column == 0 || column == width - 1 => 0.0,
        _ => {
            let (up, down) = ((at + old.len() - width) % old.len(), (at + width) % old.len());
            (old[up] + old[down] + old[at - 1] + old[at + 1]) / 4.0
        }
    };
    (0..old.len()).map(cell).collect()
}

fn serial(columns: usize) -> Vec<f64> {
    (0..STEPS).fold(start(0, columns), |mut grid, _| {
        for row in grid.chunks_mut(columns + 2) {
            (row[0], row[columns + 1]) = (row[columns], row[1]);
        }
        diffuse(&grid, columns + 2)
    })
}

#[test]
fn it_runs_alone() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| main().unwrap());
}

/// This test is also what mpirun starts.
#[test]
#[ignore = "outside: mpirun"]
fn it_runs_under_mpirun() {
    if std::env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return main().unwrap();
    }
    mlx5_emulator::Emulator::new().test(|_| {
        let mut mpirun = std::process::Command::new("mpirun");
        mpirun.args(["--allow-run-as-root", "--oversubscribe", "-n", "3"]);
        let output = mpirun
            .arg(std::env::current_exe().unwrap())
            .args(["--ignored", "--nocapture"])
            .output()
            .unwrap();
        let says = String::from_utf8_lossy(&output.stdout).contains("3 rank(s) match");
        assert!(output.status.success() && says, "{output:#?}");
    });
}
