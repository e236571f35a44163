// Which tiles a persistent block works on. clusters.py explains why two launches may share the work.
#pragma once
#include "hopper.cuh"

struct Share {
  int blocks;                 // Of both launches together. In each round, each takes one tile.
  int first_even, first_odd;  // Where this launch's tiles start within a round.
  int down;                   // Tiles down the widest cluster.

  DEVICE int tile(int round) const { return round * blocks + (round % 2 ? first_odd : first_even) + blockIdx.x; }
};

// Once every block of the first launch is running, the second starts on the multiprocessors that are left.
DEVICE void admit_second_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

// Later kernels wait only for the second launch, so it must not end before the first. The first does not wait here.
DEVICE void outlast_first_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
