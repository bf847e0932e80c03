/* Prints the microseconds that kiln_launch takes to double a host vector of that many floats.
 * rust/benches/launch.rs is its twin. */

#include <kiln/runtime/kiln.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const char kGraph[] =
    "{\"inputs\": [{\"name\": \"x\", \"dtype\": \"f32\", \"shape\": [\"n\"]}],"
    " \"nodes\": [{\"name\": \"y\", \"op\": \"mul_scalar\", \"inputs\": [\"x\"], \"value\": 2}],"
    " \"outputs\": [\"y\"]}";

static void Check(KilnStatus status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_last_error());
  exit(1);
}

static double Microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

int main(int argc, char** argv) {
  int64_t count = argc == 2 ? strtoll(argv[1], NULL, 10) : 0;
  if (count <= 0) {
    fprintf(stderr, "usage: launch_bench ELEMENTS\n");
    return 2;
  }
  KilnArtifact artifact;
  KilnKernel* kernel = NULL;
  Check(kiln_compile(&(KilnGraph){kGraph, sizeof kGraph - 1}, NULL, &artifact));
  Check(kiln_load(artifact.data, artifact.size, &kernel));
  kiln_release(&artifact);

  const int64_t padded = (count + 15) / 16 * 16;
  float* memory = aligned_alloc(64, 2 * padded * sizeof(float));
  for (int64_t i = 0; i < count; ++i) memory[i] = 1;

  const int64_t calls = 1 + 50000000 / (count + 1000);
  double best = 1e300;
  for (int batch = 0; batch < 25; ++batch) {
    const double start = Microseconds();
    for (int64_t call = 0; call < calls; ++call) {
      const DLTensor x = {memory, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &count};
      const DLTensor y = {memory + padded, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &count};
      Check(kiln_launch(kernel, &x, 1, &y, 1, &(KilnLaunchOptions){0}));
    }
    const double time = Microseconds() - start;
    if (time < best) best = time;
  }
  printf("%g\n", best / (double)calls);
  free(memory);
  kiln_free(kernel);
  return 0;
}
