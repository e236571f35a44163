// Warp-specialised, persistent attention without a mask, for sm_90a.
//
// One producer thread streams tiles of K and V through a ring in shared memory; the blocks of a cluster each fetch a
// part and share it. Each consumer warpgroup keeps 64 queries in registers. The consumers take turns on the tensor
// cores, so that one's softmax runs during the others' products.
//
// Set by the loader: BITS (16 or 8), FP16, HEAD_DIM, CONSUMERS, CLUSTER, SLOTS, TURNS.
#include "hopper.cuh"

constexpr int KEYS = 128;  // Per tile.
constexpr int QUERIES = 64 * CONSUMERS;
constexpr int VECTOR_BYTES = HEAD_DIM * BITS / 8;
constexpr int TILE_BYTES = KEYS * VECTOR_BYTES;

#if BITS == 16
#include "softmax_16.cuh"
#else
#include "softmax_8.cuh"
#endif

// A tile is stored as panels of rows that are no wider than the swizzle.
constexpr int ROW_BYTES = VECTOR_BYTES < 128 ? VECTOR_BYTES : 128;
constexpr int PANEL_BYTES = KEYS * ROW_BYTES;
constexpr int SLOT_BYTES = TILE_BYTES + SLOT_SUFFIX_BYTES;
constexpr int QUERY_STEPS = VECTOR_BYTES / 32;

struct Problem {
  const char* q;
  char* out;  // Contiguous [rows, queries, heads, HEAD_DIM], 16-bit.
  const float* query_scales;
  const float2* tile_scales;
  i64 q_row_bytes, q_token_bytes, q_head_bytes;
  int rows, heads, queries, keys;
  float logit_scale;  // To powers of two.
};

// A position in the ring. Keys and values alternate in it.
struct Ring {
  u32 base, slot = 0, parity = 0;

  DEVICE u32 tile() const { return base + slot * SLOT_BYTES; }
  DEVICE u32 full() const { return base + SLOTS * SLOT_BYTES + slot * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

// The tiles of queries that this block works on. A cluster's blocks take neighbouring tiles of one head.
struct Work {
  int index = blockIdx.x;

  DEVICE static int per_head(const Problem& p) { return (p.queries + QUERIES * CLUSTER - 1) / (QUERIES * CLUSTER) * CLUSTER; }
  DEVICE bool remains(const Problem& p) const { return index < per_head(p) * p.heads * p.rows; }
  DEVICE Work next() const { return {index + (int)gridDim.x}; }
  DEVICE int row_and_head(const Problem& p) const { return index / per_head(p); }
  DEVICE int row(const Problem& p) const { return row_and_head(p) / p.heads; }
  DEVICE int head(const Problem& p) const { return row_and_head(p) % p.heads; }
  // The first of this thread's two queries. The other is 8 further on.
  DEVICE int query(const Problem& p) const {
    return index % per_head(p) * QUERIES + (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4;
  }
};

DEVICE void produce(const Problem& p, const TensorMap& k_map, const TensorMap& v_map, Ring ring) {
  const int rank = blockIdx.x % CLUSTER;
  for (Work work; work.remains(p); work = work.next()) {
    const int head = work.head(p), row = work.row(p);
    for (int key = 0; key < p.keys; key += KEYS) {
      UNROLL for (int is_value = 0; is_value < 2; is_value++) {
        barrier_wait(ring.empty(), ring.parity ^ 1);
        barrier_expect(ring.full(), TILE_BYTES);
        if (is_value && VALUES_TRANSPOSED) {
          const u32 to = ring.tile() + rank * (TILE_BYTES / CLUSTER);
          copy_box<CLUSTER>(to, v_map, ring.full(), key, rank * (HEAD_DIM / CLUSTER), head, row);
        } else {
          UNROLL for (int panel = 0; panel < VECTOR_BYTES / ROW_BYTES; panel++) {
            const u32 to = ring.tile() + panel * PANEL_BYTES + rank * (PANEL_BYTES / CLUSTER);
            const int channel = panel * ROW_BYTES * 8 / BITS;
            copy_box<CLUSTER>(to, is_value ? v_map : k_map, ring.full(), channel, key + rank * (KEYS / CLUSTER), head, row);
          }
        }
        ring.advance();
      }
    }
  }
}

DEVICE void load_queries(const Problem& p, Work work, u32 (&q)[4 * QUERY_STEPS]) {
  const char* head = p.q + work.row(p) * p.q_row_bytes + work.head(p) * p.q_head_bytes + threadIdx.x % 4 * 4;
  UNROLL for (int r = 0; r < 2; r++) {
    const char* token = head + min(work.query(p) + 8 * r, p.queries - 1) * p.q_token_bytes;
    UNROLL for (int i = 0; i < 2 * QUERY_STEPS; i++) q[2 * i + r] = __ldg((const u32*)(token + 16 * i));
  }
}

DEVICE void store_output(const Problem& p, Work work, const Softmax& softmax) {
  UNROLL for (int r = 0; r < 2; r++) {
    const float inverse = 1.0f / softmax.total(r);
    const int query = work.query(p) + 8 * r;
    if (query >= p.queries) continue;
    const i64 vector = ((i64)work.row(p) * p.queries + query) * p.heads + work.head(p);
    u32* to = (u32*)(p.out + vector * HEAD_DIM * 2) + threadIdx.x % 4;
    UNROLL for (int i = 0; i < HEAD_DIM / 8; i++)
      to[4 * i] = pack_16_bit<FP16>(softmax.out[4 * i + 2 * r] * inverse, softmax.out[4 * i + 2 * r + 1] * inverse);
  }
}

DEVICE void consume(const Problem& p, Ring ring, int group) {
  const int lane = threadIdx.x % 32, tiles = (p.keys + KEYS - 1) / KEYS;
  const u32 to_peer = address_in_block(ring.base, lane % CLUSTER) - ring.base;
  u32 q[4 * QUERY_STEPS];
  Logit logits[KEYS / 2];

  auto take_turn = [&] {
    if (TURNS) named_barrier_wait(1 + group, 256);
  };
  auto pass_turn = [&] {
    if (TURNS) named_barrier_arrive(1 + (group + 1) % CONSUMERS, 256);
  };
  auto next_tile = [&] {
    const Ring at = ring;
    barrier_wait(at.full(), at.parity);
    ring.advance();
    return at;
  };
  auto release = [&](Ring at) {
    if (lane < CLUSTER) barrier_arrive(at.empty() + to_peer);
  };
  auto start_logits = [&](Ring keys) {
    mma_begin();
    const u64 tile = matrix_descriptor<ROW_BYTES>(keys.tile());
    UNROLL for (int step = 0; step < QUERY_STEPS; step++) {
      const int offset = 32 * step / ROW_BYTES * PANEL_BYTES + 32 * step % ROW_BYTES;
      multiply_keys(logits, q + 4 * step, advanced(tile, offset), step > 0);
    }
    mma_commit();
  };

  if (group == CONSUMERS - 1) pass_turn();
  Work work;
  load_queries(p, work, q);
  for (; work.remains(p); work = work.next()) {
    Softmax softmax(p.logit_scale, p.query_scales, p.tile_scales, work.row_and_head(p), work.query(p), p.queries, tiles);
    Ring keys = next_tile();
    take_turn();
    start_logits(keys);
    pass_turn();
    mma_wait<0>(logits);
    release(keys);

    for (int tile = 0; tile < tiles - 1; tile++) {
      softmax.weigh(logits, tile);
      const Ring values = next_tile();
      keys = next_tile();
      take_turn();
      softmax.start_values(values.tile());
      if (TURNS == 2) pass_turn();
      if (ONE_PRODUCT_AT_A_TIME) softmax.wait_values<0>();
      start_logits(keys);
      if (TURNS == 1) pass_turn();
      if (!ONE_PRODUCT_AT_A_TIME) softmax.wait_values<1>();
      release(values);
      softmax.collect();
      mma_wait<0>(logits);
      release(keys);
    }

    if (work.next().remains(p)) load_queries(p, work.next(), q);
    const int present = p.keys - (tiles - 1) * KEYS - lane % 4 * 2;
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      if (i / 4 * 8 + i % 2 >= present) logits[i] = ABSENT;
    softmax.weigh(logits, tiles - 1);
    const Ring values = next_tile();
    take_turn();
    softmax.start_values(values.tile());
    pass_turn();
    softmax.wait_values<0>();
    release(values);
    softmax.collect();
    store_output(p, work, softmax);
  }
  if (group == 0) take_turn();  // Leaves no barrier half passed.
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(128 * (CONSUMERS + 1), 1)
    attention(const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  if (threadIdx.x < SLOTS) {
    const Ring at{ring.base, threadIdx.x};
    barrier_init(at.full(), 1);
    barrier_init(at.empty(), 4 * CONSUMERS * CLUSTER);
  }
  for (int slot = 0; slot < SLOTS; slot++) fill_slot_suffix(shared + slot * SLOT_BYTES + TILE_BYTES);
  publish_shared();
  cluster_sync();

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 40 : 32));
    if (threadIdx.x == 0) produce(p, k_map, v_map, ring);
    __syncwarp();
    cluster_sync();  // No block may leave while another can still signal it.
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 232 : 160));
    consume(p, ring, group - 1);
    cluster_sync();
  }
}
