// The vision tower on dot products in place of matrix instructions. One size of head serves all.
#define PLAIN_FRAGMENTS
#include "tower_attention.cuh"
#include "tower_product.cuh"

KERNEL(tower_product_plain, 256, TowerProductArgs) { multiply_tower_tile(a); }
KERNEL(tower_attend_plain, 128, TowerAttentionArgs) { attend_patches<TOWER_WIDE_HEAD, 4, 16>(a); }
