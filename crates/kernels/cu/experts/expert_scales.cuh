// The factors on an expert's matrices, which NVFP4 files keep in tensors of their own. They stay with the dense
// weights, so an expert is the same bytes wherever it lies.
#pragma once
#include "common.cuh"

// The factors on a use's gate and up results. Down is linear, so its factor goes with up's.
DEVICE Pack<f32, 2> expert_scales(const ExpertScales &scales, u32 use) {
    if (!scales.choices) return {{1.0f, 1.0f}};
    u32 token = use / (scales.used + 1);
    bool shared = use - token * (scales.used + 1) == scales.used;
    u32 expert = shared ? 0 : scales.choices[use - token] & 0xffff;
    auto factor = [&](const f32 *of_routed, const f32 *of_shared) {
        const f32 *tensor = shared ? of_shared : of_routed;
        return tensor ? tensor[expert] : 1.0f;
    };
    const auto &all = scales.tensors;
    return {{factor(all[0], all[3]), factor(all[1], all[4]) * factor(all[2], all[5])}};
}
