// The activation that ACTIVATION names, as src/ops/activation.rs does.
#pragma once
#include "common/math.cuh"

enum class Activation { Identity, Gelu, GeluTanh, Silu, Tanh, Relu, Sigmoid };

INLINE float activate(float x) {
    switch (Activation::ACTIVATION) {
        case Activation::Gelu: return gelu(x);
        case Activation::GeluTanh: return gelu_tanh(x);
        case Activation::Silu: return silu(x);
        case Activation::Tanh: return tanhf(x);
        case Activation::Relu: return x < 0 ? 0 : x;
        case Activation::Sigmoid: return sigmoid(x);
        default: return x;
    }
}
