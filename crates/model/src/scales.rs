//! The `.scale` tensors beside matrices, which NVFP4 needs because its blocks' own scales have a small range.

use cuesta_formats::{Error, Gguf};

use crate::{Experts, Op, Program, Weights};

/// One factor for a matrix, or one for each expert of a layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Scale {
    pub tensor: Weights,
    /// Empty until [`Program::read_scales`].
    pub values: Vec<f32>,
}

impl Weights {
    /// The factor on this expert's matrix. A lone matrix is number 0.
    pub fn factor(&self, expert: usize) -> f32 {
        self.scale.as_ref().and_then(|scale| scale.values.get(expert).copied()).unwrap_or(1.0)
    }

    fn read_scale(&mut self, file: &Gguf) -> Result<(), Error> {
        if let Some(scale) = &mut self.scale {
            scale.values = scale.tensor.values(&scale.tensor.read(file)?);
        }
        Ok(())
    }
}

impl Experts {
    /// The scale tensors of the routed experts' gate, up and down, and then of the shared expert's.
    pub fn scale_tensors(&self) -> [Option<&Weights>; 6] {
        let routed = [&self.gate, &self.up, &self.down].map(|all| Some(&all.first));
        let shared = self.shared.as_ref().map_or([None; 3], |own| [&own.gate, &own.up, &own.down].map(Some));
        std::array::from_fn(|index| Some(&[routed, shared][index / 3][index % 3]?.scale.as_ref()?.tensor))
    }
}

impl Program {
    /// Reads every scale tensor, which a backend must do before its first step: a program is built from the header
    /// alone. A matmul's becomes part of [`Matmul::scale`](crate::Matmul::scale).
    pub fn read_scales(&mut self, file: &Gguf) -> Result<(), Error> {
        self.draft.iter_mut().try_for_each(|draft| draft.projection.read_scale(file))?;
        for op in self.ops.iter_mut().chain(self.draft.iter_mut().flat_map(|draft| &mut draft.ops)) {
            match op {
                Op::Matmuls { matmuls, .. } => {
                    for matmul in matmuls {
                        matmul.weights.read_scale(file)?;
                        matmul.scale *= matmul.weights.factor(0);
                        matmul.weights.scale = None;
                    }
                }
                Op::Experts(op) => {
                    let routed = [&mut op.gate.first, &mut op.up.first, &mut op.down.first];
                    let shared = op.shared.iter_mut().flat_map(|own| [&mut own.gate, &mut own.up, &mut own.down]);
                    routed.into_iter().chain(shared).try_for_each(|weights| weights.read_scale(file))?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
