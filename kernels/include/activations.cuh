#pragma once
// GELU and erf for a result that is about to be rounded to 16 bits. Each is within a fifth of one step of that type,
// so the rounded result is the nearest value or its neighbour.
//
// The polynomials are weighted minimax fits to the logarithm of erfc, which keeps the relative error small far into
// the tail. They fall all the way to -inf, so no input needs a clamp.

namespace ls {

LS_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The coefficients start with the constant.
LS_DEVICE float polynomial(float, float last) { return last; }

template <class... Higher>
LS_DEVICE float polynomial(float x, float constant, Higher... higher) {
  return fmaf(polynomial(x, higher...), x, constant);
}

LS_DEVICE float gelu_for_float16(float x) {
  const float tail =
      quick_exp2(polynomial(fabsf(x), -1.0f, -1.1499455f, -0.46286638f, -0.049034831f, 0.0060426895f, -0.00034122259f));
  return x * fabsf(float(x > 0) - tail);
}

// bfloat16 reaches into float32's subnormals, which quick_exp2 would flush. So this takes the tail's square root.
LS_DEVICE float gelu_for_bfloat16(float x) {
  const float root = quick_exp2(polynomial(fabsf(x), -0.5f, -0.57278255f, -0.23524788f, -0.022696032f, 0.0028283223f,
                                           -0.00022008281f, 9.501748e-6f, -1.726363e-7f));
  return x * fabsf(fmaf(-root, root, float(x > 0)));
}

// 1 + tanh(u) is 2 / (1 + exp(-2u)). Both sides of the quotient are scaled by 2^-12, again for bfloat16's subnormals.
LS_DEVICE float tanh_gelu_for_16_bits(float x) {
  float gate = 0x1p-12f + quick_exp2(fmaf(x, polynomial(x * x, -2.3022082f, -0.10294324f), -12.0f));
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(gate));
  return x * 0x1p-12f * gate;
}

// Near 0 the subtraction cancels. It is biased upwards, so that the tangent takes over there.
LS_DEVICE float erf_for_16_bits(float x) {
  const float size = fabsf(x);
  const float tail =
      quick_exp2(size * polynomial(size, -1.6279082f, -0.91837649f, -0.14893695f, 0.029797264f, -0.0029960994f));
  return copysignf(fminf(1.0f + 0x1p-21f - tail, 1.1283792f * size), x);
}

}  // namespace ls
