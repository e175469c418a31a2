//! The CPU backend against transformers, at both precisions and with each instruction set.

#[macro_use]
#[allow(dead_code, reason = "some checks are for a GPU")]
mod conformance;

use std::sync::Arc;

use conformance::images::SeeingDevice;
use conformance::{CONTEXT, Device, F32_LIMIT, SEQUENCES, TUNED_LIMIT};
use cuesta_cpu::{CpuBackend, CpuOptions, InstructionSet, Precision};
use cuesta_formats::Gguf;
use cuesta_model::Program;

/// Takes the fastest set up to `most` that this CPU runs.
fn load(
    file: Arc<Gguf>,
    program: Program,
    precision: Precision,
    most: InstructionSet,
    threads: usize,
) -> Box<CpuBackend> {
    let set = InstructionSet::supported().take_while(|&set| set as u8 <= most as u8).last().unwrap();
    let options = CpuOptions { threads, precision, sequences: SEQUENCES, context: CONTEXT, rows: CONTEXT };
    Box::new(CpuBackend::with_instructions(file, program, options, set).unwrap())
}

macro_rules! cpu {
    ($precision:ident, $limit:expr, $set:ident, $threads:literal) => {
        Device {
            load: |file, program| load(file, program, Precision::$precision, InstructionSet::$set, $threads),
            limit: $limit,
            exact: true,
        }
    };
}

conformance_tests!(f32_fastest, cpu!(F32, F32_LIMIT, Avx512, 3));
conformance_tests!(tuned_fastest, cpu!(Tuned, TUNED_LIMIT, Avx512, 1));
conformance_tests!(f32_drafts, cpu!(F32, F32_LIMIT, Avx512, 1), drafts);
conformance_tests!(tuned_drafts, cpu!(Tuned, TUNED_LIMIT, Avx512, 1), drafts);
conformance_tests!(f32_avx2, cpu!(F32, F32_LIMIT, Avx2, 1), [matches_transformers]);
conformance_tests!(tuned_avx2, cpu!(Tuned, TUNED_LIMIT, Avx2, 1), [matches_transformers, truncation_forgets_the_tail]);
conformance_tests!(f32_plain, cpu!(F32, F32_LIMIT, Plain, 1), [matches_transformers]);
conformance_tests!(tuned_plain, cpu!(Tuned, TUNED_LIMIT, Plain, 1), [matches_transformers]);

macro_rules! seeing {
    ($precision:ident, $limit:expr, $set:ident, $threads:literal) => {
        SeeingDevice {
            load: |file, program, vision| {
                let mut backend = load(file, program, Precision::$precision, InstructionSet::$set, $threads);
                backend.set_vision_encoder(Some(vision));
                backend
            },
            limit: $limit,
            vision_limit: 1e-4,
        }
    };
}

image_tests! {
    f32_images, seeing!(F32, F32_LIMIT, Avx512, 2),
    qwen_seeing [the_vision_encoder_matches_transformers, text_with_images_matches_transformers,
        a_saved_conversation_goes_on_after_its_images, reuse_knows_an_image_by_its_content,
        misplaced_images_are_refused]
    qwen35_odd [the_vision_encoder_matches_transformers, text_with_images_matches_transformers,
        drafts_change_no_answer_after_an_image]
}
image_tests! {
    tuned_images_avx2, seeing!(Tuned, TUNED_LIMIT, Avx2, 1),
    qwen_seeing [the_vision_encoder_matches_transformers, text_with_images_matches_transformers]
    qwen35_odd [text_with_images_matches_transformers]
}
image_tests!(images_plain, seeing!(F32, F32_LIMIT, Plain, 1), qwen35_odd[the_vision_encoder_matches_transformers]);

/// The largest fixture, which holds its own draft layer, takes only the checks that the others cannot stand in for.
mod f32_own_draft_layer {
    conformance_tests!(@fixture qwen35_wide, cpu!(F32, F32_LIMIT, Avx512, 1),
        [matches_transformers, drafts_match_transformers]);
}

mod tuned_own_draft_layer {
    conformance_tests!(@fixture qwen35_wide, cpu!(Tuned, TUNED_LIMIT, Avx512, 1),
        [matches_transformers, drafts_match_transformers, drafts_change_no_answer]);
}

/// Fixtures that differ from those above only in how a file is read, and in formats.
macro_rules! more_fixtures {
    ($name:ident, $device:expr) => {
        mod $name {
            conformance_tests!(@fixture qwen3moe, $device, [matches_transformers]);
            conformance_tests!(@fixture qwen3next, $device, [matches_transformers, drafts_match_transformers]);
            conformance_tests!(@fixture qwen35_nvfp4, $device, [matches_transformers, drafts_match_transformers]);
            conformance_tests!(@fixture qwen35_low, $device, [matches_transformers, drafts_match_transformers]);
        }
    };
}

more_fixtures!(f32_more, cpu!(F32, F32_LIMIT, Avx512, 1));
more_fixtures!(tuned_more, cpu!(Tuned, TUNED_LIMIT, Avx512, 1));
more_fixtures!(tuned_more_avx2, cpu!(Tuned, TUNED_LIMIT, Avx2, 1));
