//! The shared matrix product of kernels/linear/gemm.cuh: tile choice and launch. A family supplies the epilogue.

use crate::cuda::{DeviceStruct, Gpu, Half, Kernel, KernelSpec, Kernels, Launcher, Ptr, TensorMap};
use crate::host::{Buffer, Result};
use crate::ops::Operand;

/// How much of an operand can be expected to stay in L2 while the other streams through it.
const CACHED_BYTES: usize = 16 << 20;
/// The shared memory that is left for Hopper's ring of operands.
const HOPPER_OPERAND_BYTES: usize = 225 << 10;

device_struct! {
    struct GemmParams {
        a_map: TensorMap,
        w_map: TensorMap,
        a: Ptr<Half>,
        w: Ptr<Half>,
        rows: i32,
        backwards: i32,
        /// How many rows of tiles, or of clusters of them, make a band.
        band: i32,
    }
}

/// How many rows a plan is tuned for. Any plan is correct for any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rows {
    Tiny,
    Small,
    Medium,
    Large,
}

impl Rows {
    pub const ALL: [Self; 4] = [Self::Tiny, Self::Small, Self::Medium, Self::Large];

    /// The bounds are where neighbouring plans take equally long on an H100.
    pub const fn most(self) -> usize {
        match self {
            Self::Tiny => 48,
            Self::Small => 192,
            Self::Medium => 1792,
            Self::Large => usize::MAX,
        }
    }

    pub fn of(rows: usize) -> Self {
        Self::ALL[Self::ALL.partition_point(|class| class.most() < rows)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mainloop {
    Skinny = 0,
    Portable = 1,
    HopperInTurns = 2,
    HopperTogether = 3,
    HopperWidening = 4,
    HopperSplit = 5,
}

/// A weight matrix of `[n, k]`. Both are multiples of 64, unless the weights are taken as they lie and the epilogue
/// allows for it. `k` counts 16-bit elements: see [`Operand::elements`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub n: usize,
    pub k: usize,
    /// The narrowest strip that the epilogue can work on: 32, 64 or 128.
    pub least_width: usize,
    /// Whether the rows are as the host stores them, and must be put in lane order as they are loaded.
    pub host_weights: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tiling {
    shape: Shape,
    pub(super) mainloop: Mainloop,
    pub(super) tile: [usize; 3],
    stages: usize,
    threads: usize,
    cluster: usize,
    mixed: bool,
    /// The 16-bit elements between the rows of `a`.
    stride: usize,
    /// Whether the operands are f32 as it is, which the product rounds to TF32.
    rounds: bool,
    /// The shared memory that the epilogue has after the product's.
    pub(super) epilogue_bytes: usize,
    /// That of the launch, of each round of tiles, and of each 64 of `k` in a round. Only its ratios to the other
    /// candidates of one list count.
    time: [usize; 3],
}

/// The output column whose weights belong in row `row` for "lane order", in which an epilogue's lane holds eight
/// adjacent columns of every 32.
pub fn lane_order(row: usize) -> usize {
    let (octet, lane, element) = (row % 32 / 8, row % 8 / 2, row % 2);
    row / 32 * 32 + 8 * lane + 2 * octet + element
}

impl Tiling {
    fn new(shape: Shape, mainloop: Mainloop, tile: [usize; 3], stages: usize, threads: usize, cluster: usize) -> Self {
        Self {
            shape,
            mainloop,
            tile,
            stages,
            threads,
            cluster,
            mixed: false,
            stride: shape.k,
            rounds: false,
            epilogue_bytes: 0,
            // A tile's loads count too, which favours large ones.
            time: [0, 0, tile[0] * tile[1] + 32 * (tile[0] + tile[1])],
        }
    }

    pub fn choose(gpu: &Gpu, rows: Rows, shape: Shape) -> Self {
        let tiling =
            |mainloop, tile, stages, threads, cluster| Self::new(shape, mainloop, tile, stages, threads, cluster);
        // With a moderate number of rows, only a wide result has enough large tiles to fill the GPU.
        let rows = if rows == Rows::Medium && shape.n <= 1024 { Rows::Small } else { rows };
        let (width, stages) = match shape.n.next_multiple_of(192) <= shape.n + shape.n / 20 {
            true => (192, [7, 5]),
            false => (128, [9, 7]),
        };
        match (rows, gpu.has_hopper_path()) {
            (Rows::Tiny, _) => {
                // More warps can hold a longer `k` in their registers, but have more sums to add up.
                let splits = match (shape.least_width, shape.k) {
                    (32, ..=1152) => 4,
                    (32, _) => 15,
                    (_, ..=768) => 8,
                    _ => 11,
                };
                tiling(Mainloop::Skinny, [16, shape.least_width, 64], 1, 32 * (splits.min(shape.k / 32) + 1), 1)
            }
            (Rows::Small, false) => tiling(Mainloop::Portable, [64, 64, 64], 4, 128, 1),
            (Rows::Medium, false) => tiling(Mainloop::Portable, [64, 128, 64], 3, 128, 1),
            // A warp that holds wide strips reads more shared memory, so the block must write less of it.
            (Rows::Large, false) if shape.least_width > 64 => tiling(Mainloop::Portable, [256, 128, 32], 3, 256, 1),
            (Rows::Large, false) => tiling(Mainloop::Portable, [128, 128, 32], 3, 128, 1),
            (Rows::Small, true) => tiling(Mainloop::HopperInTurns, [64, 64, 64], 12, 384, 1),
            (Rows::Medium, true) => tiling(Mainloop::HopperInTurns, [64, width, 64], stages[0], 384, 1),
            (Rows::Large, true) => tiling(Mainloop::HopperInTurns, [128, width, 64], stages[1], 384, 2),
        }
    }

    /// The same for any type of operand. Splitting f32 happens in registers, which rules out wgmma and large tiles.
    pub fn for_operand(gpu: &Gpu, rows: Rows, shape: Shape, operand: Operand) -> Self {
        let portable = |rows| Self::choose(&Gpu { capability: 80, ..*gpu }, rows, shape);
        match (operand, rows) {
            (Operand::F32, Rows::Large) => Self { tile: [64, 128, 32], stages: 4, ..portable(Rows::Medium) },
            (Operand::F32, _) => portable(rows.min(Rows::Small)),
            // These have no mma.sync for FP8, and widening it takes registers too.
            (Operand::Fp8, _) if (100..120).contains(&gpu.capability) => portable(rows.min(Rows::Small)),
            _ => Self::choose(gpu, rows, shape),
        }
    }

    /// For 8-bit weights and an input in f16, whose values `k` counts. The product widens the weights. Without Hopper's
    /// path, there is only the one for a few rows.
    pub fn widening(gpu: &Gpu, rows: Rows, shape: Shape) -> Self {
        let plain = Self { mixed: true, ..Self::choose(gpu, rows, shape) };
        if plain.mainloop == Mainloop::Skinny {
            // Fewer than twelve warps would take too long to widen a long `k`.
            let is_long = shape.k > shape.n.max(768);
            return Self { threads: if is_long { plain.threads.max(32 * 13) } else { plain.threads }, ..plain };
        }
        assert!(plain.is_hopper() && plain.tile == [64; 3], "no product widens for so many rows");
        Self { mainloop: Mainloop::HopperWidening, ..plain }
    }

    /// The same for INT8 weights on Hopper's path, and tiles of at most `widest` columns. The product quantises the
    /// input.
    pub fn quantising(gpu: &Gpu, rows: Rows, shape: Shape, widest: usize) -> Self {
        let plain = Self::choose(gpu, rows, shape);
        assert!(plain.is_hopper() && plain.tile[0] == 64, "quantising leaves registers for one strip");
        let mixed = Self { mixed: true, tile: [64, plain.tile[1].min(widest), 64], ..plain };
        Self { stages: HOPPER_OPERAND_BYTES / mixed.stage_bytes(), ..mixed }
    }

    /// For an epilogue that does not fit beside the sums of Hopper's largest tile.
    pub fn with_spare_registers(self) -> Self {
        if self.tile == [128, 192, 64] { Self { tile: [128, 128, 64], stages: 7, ..self } } else { self }
    }

    /// The candidates for operands that nothing has prepared: their rows are `stride` apart, a multiple of 8, with
    /// padding that is never read, and for TF32 they are yet to be rounded. Times are nanoseconds, as fitted on an H100.
    pub(super) fn for_host_operands(gpu: &Gpu, shape: Shape, stride: usize, operand: Operand) -> Vec<Self> {
        use Mainloop::{HopperInTurns, HopperSplit, HopperTogether, Portable, Skinny};
        let timed = |mainloop, tile, stages, threads, cluster, time| {
            let rounds = operand == Operand::Tf32 && mainloop != Skinny;
            Self { stride, rounds, time, ..Self::new(shape, mainloop, tile, stages, threads, cluster) }
        };
        let skinny = |time| timed(Skinny, [16, 32, 64], 1, 32 * ((shape.k / 32).min(8) + 1), 1, time);
        let mut all = match operand {
            Operand::F32 => vec![skinny([2000, 1500, 130]), timed(Portable, [64; 3], 4, 128, 1, [2000, 600, 560])],
            _ if gpu.has_hopper_path() => vec![
                timed(HopperSplit, [64, 64, 64], 6, 160, 2, [1900, 800, 220]),
                timed(HopperSplit, [64, 64, 64], 6, 160, 1, [2000, 450, 160]),
                timed(HopperSplit, [64, 128, 64], 4, 160, 1, [1900, 450, 265]),
                timed(HopperInTurns, [128, 128, 64], 6, 384, 1, [3100, 800, 365]),
                timed(HopperInTurns, [128, 192, 64], 5, 384, 2, [5300, 450, 520]),
                timed(HopperTogether, [128, 256, 64], 4, 384, 2, [3400, 2550, 640]),
            ],
            _ => vec![
                skinny([2000, 800, 75]),
                timed(Portable, [64, 64, 64], 4, 128, 1, [2000, 400, 250]),
                timed(Portable, [128, 128, 32], 3, 128, 1, [2000, 2700, 595]),
            ],
        };
        // Its loop over `k` is unrolled.
        all.retain(|tiling| tiling.mainloop != Skinny || shape.k.is_multiple_of(32) && shape.k <= 8192);
        all
    }

    /// Gives the epilogue of a persistent product as many buffers of so many `bytes` as fit, but at most two.
    pub(super) fn with_epilogue_buffers(self, bytes: usize) -> Self {
        let room = if self.is_persistent() { HOPPER_OPERAND_BYTES - self.stages * self.stage_bytes() } else { 0 };
        Self { epilogue_bytes: (room / bytes).min(2) * bytes, ..self }
    }

    /// The candidates for many rows and a `k` so long that the epilogue is not worth hiding. Tiles then take long,
    /// so a call should choose by [`Self::cost`].
    pub fn for_long_k(gpu: &Gpu, shape: Shape) -> Vec<Self> {
        if !gpu.has_hopper_path() {
            let small = Self { stages: 5, ..Self::choose(gpu, Rows::Large, shape) };
            return vec![small, Self { tile: [192, 192, 32], stages: 3, threads: 256, ..small }];
        }
        let together = |m, stages| Self::new(shape, Mainloop::HopperTogether, [m, 192, 64], stages, 128 + 2 * m, 2);
        vec![together(192, 4), together(128, 5)]
    }

    /// The same for two streams. The text's rows can leave few tiles in a last round, which wider ones avoid.
    pub fn for_two_streams(gpu: &Gpu, shape: Shape) -> Vec<Self> {
        let wider = Self::new(shape, Mainloop::HopperTogether, [128, 224, 64], 5, 384, 2);
        Self::for_long_k(gpu, shape).into_iter().chain(gpu.has_hopper_path().then_some(wider)).collect()
    }

    /// The rows that the tiles of two streams cover, up to the end of the second.
    pub fn covered(&self, [first, second]: [usize; 2]) -> usize {
        if second == 0 { first } else { first.next_multiple_of(self.tile[0] * self.stacked()) + second }
    }

    /// Proportional to the time on a GPU whose multiprocessors each work on one tile at a time. Also gives the most
    /// rows that cost the same.
    pub fn cost(&self, rows: usize, multiprocessors: usize) -> (usize, usize) {
        let ([down, across], at_once) = (self.grid(rows), multiprocessors.div_ceil(self.cluster));
        let (rounds, [launch, round, step]) = ((down * across).div_ceil(at_once), self.time);
        let steps = self.shape.k.div_ceil(64 * self.cluster / self.stacked());
        (launch + rounds * (round + steps * step), rounds * at_once / across * self.tile[0] * self.stacked())
    }

    /// Whether each sum goes through `k` from its start to its end. All such tilings of one path give the same bits.
    pub(super) fn sums_in_order(&self) -> bool {
        self.mainloop != Mainloop::Skinny && self.cluster == self.stacked()
    }

    fn is_hopper(&self) -> bool {
        !matches!(self.mainloop, Mainloop::Skinny | Mainloop::Portable)
    }

    fn is_persistent(&self) -> bool {
        matches!(self.mainloop, Mainloop::HopperInTurns | Mainloop::HopperTogether)
    }

    fn widens(&self) -> bool {
        self.mixed && !self.is_persistent()
    }

    fn is_banded(&self) -> bool {
        self.shape.n * self.shape.k * size_of::<Half>() > CACHED_BYTES
    }

    pub fn strip_width(&self) -> usize {
        match (self.mainloop, self.tile[1]) {
            (Mainloop::Portable, 192) => 96,
            (Mainloop::Portable, _) => self.shape.least_width.max(64),
            (_, width) => width,
        }
    }

    /// How many tiles a cluster has, one above the other.
    fn stacked(&self) -> usize {
        if self.mainloop == Mainloop::HopperSplit { 1 } else { self.cluster }
    }

    /// The rows and columns of clusters that cover the result.
    fn grid(&self, rows: usize) -> [usize; 2] {
        [rows.div_ceil(self.tile[0] * self.stacked()), self.shape.n.div_ceil(self.tile[1])]
    }

    /// How many strips cover a row of the result.
    pub fn strips_across(&self) -> usize {
        self.shape.n.div_ceil(self.strip_width())
    }

    /// The 16-bit elements in a row of the weights.
    fn weight_stride(&self) -> usize {
        if self.mixed { self.shape.k.next_multiple_of(128) / 2 } else { self.stride }
    }

    /// Among how many warps the product for a few rows shares `k`.
    fn splits(&self) -> usize {
        self.threads / 32 - 1
    }

    fn stage_bytes(&self) -> usize {
        let [m, n, k] = self.tile;
        (if self.mixed && !self.widens() { 2 * m } else { m } + n) * k * size_of::<Half>()
    }

    fn shared_bytes(&self) -> usize {
        let operands = self.stages * self.stage_bytes();
        match self.mainloop {
            Mainloop::Skinny => self.splits() * self.tile[0] * self.tile[1] * size_of::<f32>(),
            Mainloop::Portable => operands,
            // The barriers and the alignment take 1 KiB each.
            Mainloop::HopperSplit => operands + self.tile[1] * (64 - 64 / self.cluster) * size_of::<f32>() + 2048,
            _ => operands + self.epilogue_bytes + 2048,
        }
    }

    /// An operand's rows as TMA takes them, in boxes of `height`.
    fn map(&self, values: Buffer<Half>, stride: usize, height: usize) -> Result<TensorMap> {
        let describe = if self.rounds { TensorMap::rounding } else { TensorMap::padded };
        describe(values, [values.len / stride, stride.min(self.shape.k)], stride, [height, self.tile[2]])
    }
}

pub struct Gemm {
    kernel: Kernel,
    pub(super) tiling: Tiling,
}

impl Gemm {
    /// `file` holds the epilogue, and `specialise` adds its constants and its parameter struct.
    pub fn new(
        kernels: &mut Kernels,
        (name, file): (&str, &'static str),
        tiling: Tiling,
        specialise: impl FnOnce(KernelSpec) -> KernelSpec,
    ) -> Self {
        let [m, n, k] = tiling.tile;
        let variant = match (tiling.mixed, tiling.widens()) {
            _ if tiling.stacked() < tiling.cluster => "_split",
            (false, _) => "",
            (true, true) => "_widening",
            (true, false) => "_quantising",
        };
        let spec = KernelSpec::new(format!("{name}_{m}x{n}{variant}"), file, tiling.threads, tiling.shared_bytes())
            .clustered(tiling.cluster)
            .define("MAINLOOP", tiling.mainloop as u8)
            .define("TAKE_TURNS", tiling.mainloop == Mainloop::HopperInTurns)
            .define("HOST_WEIGHTS", tiling.shape.host_weights)
            .define("BANDED", tiling.is_banded())
            .define("MIXED", u8::from(tiling.mixed))
            .define("WIDENS", u8::from(tiling.widens()))
            .define("ROUNDS", tiling.rounds)
            .define("SPLITS", tiling.splits())
            .define("STRIP_WIDTH", tiling.strip_width())
            .define("N", tiling.shape.n)
            .define("K", tiling.shape.k)
            .define("ROW_STRIDE", tiling.stride)
            .define("TILE_M", m)
            .define("TILE_N", n)
            .define("TILE_K", k)
            .define("STAGES", tiling.stages)
            .using::<GemmParams>();
        Self { kernel: kernels.add(specialise(spec)), tiling }
    }

    /// See [`Tiling::cost`].
    pub fn cost(&self, rows: usize, multiprocessors: usize) -> usize {
        self.tiling.cost(rows, multiprocessors).0
    }

    /// Multiplies the first `rows` rows of `a` by the transpose of `w`.
    ///
    /// # Safety
    /// All buffers, the epilogue's too, must be device memory that stays valid until the work is done.
    /// `epilogue` must be the kernel's second parameter. The kernel reads `w` early.
    pub unsafe fn launch(
        &self,
        launcher: &mut Launcher,
        a: Buffer<Half>,
        w: Buffer<Half>,
        rows: usize,
        epilogue: &impl DeviceStruct,
    ) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(launcher, a, Some(w), rows, epilogue) }
    }

    /// Whole rows of weights as TMA takes them, if the kernel uses it.
    pub fn weight_map(&self, w: Buffer<Half>) -> Result<TensorMap> {
        let (tiling, k) = (&self.tiling, self.tiling.weight_stride());
        match (tiling.is_hopper() && !tiling.widens(), tiling.shape.host_weights) {
            (false, _) => Ok(TensorMap::default()),
            (true, true) => TensorMap::lane_order(w, [w.len / k, k]),
            (true, false) => tiling.map(w, k, tiling.tile[1] / tiling.stacked()),
        }
    }

    /// The same as [`Self::launch`], but `w` is `None` if the epilogue's parameters hold the weights.
    pub unsafe fn launch_with(
        &self,
        launcher: &mut Launcher,
        a: Buffer<Half>,
        w: Option<Buffer<Half>>,
        rows: usize,
        epilogue: &impl DeviceStruct,
    ) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.launch_streams(launcher, a, w, [rows, 0], epilogue) }
    }

    /// The same for the rows of two streams, or of one and none.
    pub unsafe fn launch_streams(
        &self,
        launcher: &mut Launcher,
        a: Buffer<Half>,
        w: Option<Buffer<Half>>,
        streams: [usize; 2],
        epilogue: &impl DeviceStruct,
    ) -> Result {
        let rows = streams[0] + streams[1];
        if rows == 0 {
            return Ok(());
        }
        let Tiling { shape: Shape { n, k, .. }, tile: [tile_m, ..], cluster, stride, .. } = self.tiling;
        let (a, w) = (a.part(0, rows * stride), w.map(|w| w.part(0, n * self.tiling.weight_stride())));
        let [down, across] = self.tiling.grid(self.tiling.covered(streams));
        let bands = down.div_ceil((CACHED_BYTES / (tile_m * cluster * k * size_of::<Half>())).max(1));
        let mut clusters = down * across;
        let (mut a_map, w_map) = (TensorMap::default(), w.map(|w| self.weight_map(w)).transpose()?.unwrap_or_default());
        if self.tiling.is_hopper() {
            let height = if self.tiling.mainloop == Mainloop::HopperSplit { tile_m.min(rows) } else { tile_m };
            a_map = self.tiling.map(a, stride, height)?;
        }
        if self.tiling.is_persistent() {
            clusters = clusters.min(launcher.multiprocessors().div_ceil(cluster));
        }
        let params = GemmParams {
            a_map,
            w_map,
            a: a.into(),
            w: w.into(),
            rows: rows as i32,
            backwards: launcher.backwards(),
            band: down.div_ceil(bands) as i32,
        };
        // SAFETY: the caller's promise; `part` has checked that both operands are large enough.
        unsafe { launcher.launch(self.kernel, clusters * cluster, arguments!(&params, epilogue)) }
    }
}
