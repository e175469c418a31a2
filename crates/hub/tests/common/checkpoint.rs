//! A one-layer Granite MoE checkpoint in which every value is its own index over 1024.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

pub struct Checkpoint {
    pub config: Value,
    pub tokenizer: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub shards: usize,
}

impl Checkpoint {
    pub fn new() -> Checkpoint {
        let config = json!({
            "model_type": "granitemoe", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 8,
            "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2,
            "vocab_size": 8, "max_position_embeddings": 64, "tie_word_embeddings": true, "eos_token_id": [4, 3],
            "rope_theta": 500.0, "rope_scaling": null, "logits_scaling": 6.0,
        });
        let tokenizer = json!({
            "model": { "type": "BPE", "vocab": { "a": 0, "b": 1, "ab": 2 }, "merges": [["a", "b"]] },
            "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "use_regex": true },
            "added_tokens": [
                { "id": 3, "content": "<end>", "special": true },
                { "id": 4, "content": "<|stop|>", "special": false },
                { "id": 5, "content": "<think>", "special": false },
            ],
        });
        let mut checkpoint = Checkpoint { config, tokenizer, tensors: BTreeMap::new(), shards: 1 };
        checkpoint.add("embed_tokens", &[8, 32]);
        checkpoint.add("norm", &[32]);
        for (name, shape) in [
            ("input_layernorm", &[32][..]),
            ("post_attention_layernorm", &[32]),
            ("self_attn.q_proj", &[32, 32]),
            ("self_attn.k_proj", &[16, 32]),
            ("self_attn.v_proj", &[16, 32]),
            ("self_attn.o_proj", &[32, 32]),
            ("block_sparse_moe.router.layer", &[3, 32]),
            ("block_sparse_moe.input_linear", &[3, 16, 32]),
            ("block_sparse_moe.output_linear", &[3, 32, 8]),
        ] {
            checkpoint.add(&format!("layers.0.{name}"), shape);
        }
        checkpoint
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) {
        let values = (0..shape.iter().product()).map(|index: usize| index as f32 / 1024.0).collect();
        self.tensors.insert(format!("model.{name}.weight"), (shape.to_vec(), values));
    }

    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let text = |name: &str, value: &Value| (name.to_owned(), value.to_string().into_bytes());
        let settings = json!({ "eos_token": { "content": "<end>" }, "chat_template": "{{ messages[0].content }}" });
        let mut files = vec![
            text("config.json", &self.config),
            text("tokenizer.json", &self.tokenizer),
            text("tokenizer_config.json", &settings),
        ];
        let mut index = json!({ "weight_map": {} });
        for shard in 0..self.shards {
            let file = if self.shards == 1 { "model.safetensors".into() } else { format!("model-{shard}.safetensors") };
            let (mut header, mut data) = (json!({ "__metadata__": { "format": "pt" } }), Vec::new());
            for (name, (shape, values)) in self.tensors.iter().skip(shard).step_by(self.shards) {
                let offsets = [data.len(), data.len() + 4 * values.len()];
                header[name] = json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets });
                index["weight_map"][name] = json!(file);
                data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            let header = header.to_string();
            files.push((file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()));
        }
        files.extend((self.shards > 1).then(|| text("model.safetensors.index.json", &index)));
        files
    }

    pub fn write(&self, folder: &Path) {
        std::fs::create_dir_all(folder).unwrap();
        self.files().into_iter().for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes).unwrap());
    }
}
