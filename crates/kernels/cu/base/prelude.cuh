// Everything that differs between NVIDIA and AMD. Kernels use these names and no vendor header.
// Waves are 32 lanes wide, blocks are one-dimensional, and every lane of a wave must reach a shuffle or a ballot.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef float f32;

// Whether copied bytes are read again: by this multiprocessor, by another, or not in this step. The last are the first
// to leave the L2 cache, which then keeps the kernels' own code.
enum class Reuse { Nearby, Elsewhere, Never };

#if defined(CUESTA_EMULATOR)
#include "emulated_prelude.h"
#elif defined(__HIP__)
#include "prelude_amd.cuh"
#else
#include "prelude_nvidia.cuh"
#endif

// Precedes a kernel: caps its registers so that this many blocks fit on a multiprocessor (`__launch_bounds__`). Code
// for sm_100 and later needs more registers, so it has its own number.
#ifndef RESIDENT_BLOCKS
#define RESIDENT_BLOCKS(name, blocks, from_sm_100)
#endif
