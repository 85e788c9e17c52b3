"""The weight vectors of a linear-kernel model, by compensated summation in twice the working
precision (Ogita, Rump and Oishi, 2005). On unscaled columns, a term can be 1e9 times the sum."""

import numpy as np

from widemargin.engine.kernels.evaluator import Routing
from widemargin.engine.runtime.arrays import Array, as_read_only
from widemargin.engine.runtime.jit import jit, jit_internal


def compute_weight_vectors(dual: Array, routing: Routing, vectors: Array) -> Array:
    sums, errors = np.zeros((2, routing.n_outputs, vectors.shape[1]))
    dual, vectors = (as_read_only(np.ascontiguousarray(array)) for array in (dual, vectors))
    _add_terms(dual, vectors, routing, sums, errors)
    return sums + errors


@jit
def _add_terms(dual: Array, vectors: Array, routing: Routing, sums: Array, errors: Array) -> None:
    for section in range(len(routing.outputs)):
        for vector_index in range(routing.sections[section], routing.sections[section + 1]):
            for dual_row in range(len(dual)):
                if dual[dual_row, vector_index]:
                    output = routing.outputs[section, dual_row]
                    _add_term(
                        dual[dual_row, vector_index],
                        vectors[vector_index],
                        sums[output],
                        errors[output],
                    )


@jit_internal
def _add_term(weight: float, vector: Array, total: Array, errors: Array) -> None:
    weight_high, weight_low = _split_mantissa(weight)
    for column in range(len(vector)):
        value_high, value_low = _split_mantissa(vector[column])
        term, old = weight * vector[column], total[column]
        new = total[column] = old + term
        sum_error = (old - (new - (new - old))) + (term - (new - old))
        high_error = weight_high * value_high - term
        product_error = high_error + weight_high * value_low + weight_low * value_high
        errors[column] += sum_error + (product_error + weight_low * value_low)


@jit_internal
def _split_mantissa(value: float) -> tuple[float, float]:
    """Return two 26-bit floats that sum to `value`, so that products of such parts are exact."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high
