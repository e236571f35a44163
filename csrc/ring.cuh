// A ring of SLOTS tiles in shared memory, which one producer thread per block fills and consumer warps drain.
// The blocks of a cluster write into each other's slots, so a slot is empty only once all of them have read it.
#pragma once
#include "share.cuh"

template <int SLOT_BYTES>
struct RingOf {
  u32 base, slot = 0, parity = 0;

  DEVICE u32 tile() const { return base + slot * SLOT_BYTES; }
  DEVICE u32 full() const { return base + SLOTS * SLOT_BYTES + slot * 16; }
  DEVICE u32 empty() const { return full() + 8; }

  // By all threads, after their other writes to shared memory. Each block has `readers` warps that read a slot.
  DEVICE void open(int readers) const {
    __syncthreads();
    if (threadIdx.x == 0) {
      UNROLL for (u32 index = 0; index < SLOTS; index++) {
        barrier_init(RingOf{base, index}.full(), 1);
        barrier_init(RingOf{base, index}.empty(), readers * CLUSTER);
      }
    }
    publish_shared();
    cluster_sync();
  }

  DEVICE RingOf next_to_fill(int bytes) {
    barrier_wait(empty(), parity ^ 1);
    barrier_expect(full(), bytes);
    return advance();
  }

  DEVICE void wait_until_full() const { barrier_wait(full(), parity); }

  DEVICE RingOf next_to_read() {
    wait_until_full();
    return advance();
  }

  // Lane i of each warp tells block i. Other lanes get 0.
  DEVICE u32 release_base() const {
    const int lane = threadIdx.x % 32;
    u32 address = lane < CLUSTER ? address_in_block(RingOf{base}.empty(), lane) : 0;
    pin(address);
    return address;
  }

  DEVICE void release(u32 release_base) const {
    if (release_base) barrier_arrive(release_base + slot * 16);
  }

  DEVICE void skip(int slots) {
    parity ^= (slot + slots) / SLOTS % 2;
    slot = (slot + slots) % SLOTS;
  }

  DEVICE RingOf advance() {
    const RingOf at = *this;
    if (++slot == SLOTS) slot = 0, parity ^= 1;
    return at;
  }
};

// Warpgroup 0 gives up its registers and produces with one thread. The others each take REGISTERS and consume.
template <int GROUPS, int REGISTERS, typename Produce, typename Consume>
DEVICE void specialise(Produce produce, Consume consume) {
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  admit_second_launch();
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"((GROUPS == 2 ? 504 : 512) - GROUPS * REGISTERS));
    if (__shfl_sync(~0u, threadIdx.x / 32, 0) == 0 && is_elected()) produce();
    __syncwarp();
    cluster_sync();  // No block may leave while another can still signal it.
    outlast_first_launch();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    consume(group - 1);
    cluster_sync();
  }
}
