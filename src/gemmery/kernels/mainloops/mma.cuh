// The mma mainloop's multiplication: one mma.sync instruction.

DEVICE void multiply(Vector<Accumulator, C::VALUES>& sums, const A::Fragment& a, const B::Fragment& b) {
  auto registers = bit_cast<C::Fragment>(sums);
  ptx::mma(registers, a, b);
  sums = bit_cast<Vector<Accumulator, C::VALUES>>(registers);
}
