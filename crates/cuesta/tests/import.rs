//! A checkpoint that transformers saved gives transformers' own results once it is imported.

mod common;

use common::{Scratch, fixture};
use serde_json::Value;

/// The mean difference from the expected log-probabilities.
fn mean_error(checkpoint: &str, quant: &str) -> f64 {
    let (model, cases) = (fixture(checkpoint), fixture(&format!("{checkpoint}.json")));
    let flags = ["--quant", quant, "--device", "cpu", "--precision", "f32", "--top", "64"];
    let arguments = ["score", model.to_str().unwrap(), "--cases", cases.to_str().unwrap()];
    let found = Scratch::new().run(arguments.into_iter().chain(flags)).json();
    let expected: Value = serde_json::from_slice(&std::fs::read(cases).unwrap()).unwrap();
    let positions = |results: &Value| -> Vec<Vec<(u32, f64)>> {
        let tops = results["cases"].as_array().unwrap().iter().map(|case| case["top"].clone());
        tops.flat_map(|top| serde_json::from_value::<Vec<_>>(top).unwrap()).collect()
    };
    let (found, expected) = (positions(&found), positions(&expected));
    assert_eq!(found.len(), expected.len());
    let mut errors = Vec::new();
    for (found, expected) in found.iter().zip(expected) {
        // A token that fell out of the list is at least as unlikely as the last one in it.
        let score = |id| found.iter().find(|entry| entry.0 == id).or(found.last()).unwrap().1;
        errors.extend(expected.into_iter().map(|(id, wanted)| (score(id) - wanted).abs()));
    }
    errors.iter().sum::<f64>() / errors.len() as f64
}

#[test]
fn a_qwen_import_scores_as_the_checkpoint_does() {
    for checkpoint in ["qwen-checkpoint", "qwen35-checkpoint"] {
        for (quant, limit) in [("f32", 0.001), ("q8_0", 0.1)] {
            let error = mean_error(checkpoint, quant);
            assert!(error <= limit, "{checkpoint} as {quant}: the mean error is {error}");
        }
    }
}
