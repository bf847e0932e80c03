/* Compiles a graph (on KILN_SERVER if that is set) and runs it. Build it with CMake, or with:
 *
 *   cc row_norms.c $(pkg-config --cflags --libs kiln) */

#include <kiln/runtime/kiln.h>
#include <stdio.h>
#include <stdlib.h>

static const char kGraph[] =
    "{\"inputs\": [{\"name\": \"x\", \"dtype\": \"f32\", \"shape\": [\"rows\", 2]}],"
    " \"nodes\": [{\"name\": \"squares\", \"op\": \"sqr\", \"inputs\": [\"x\"]},"
    "  {\"name\": \"sums\", \"op\": \"sum_dim\", \"inputs\": [\"squares\"], \"axis\": 1},"
    "  {\"name\": \"norms\", \"op\": \"sqrt\", \"inputs\": [\"sums\"]}],"
    " \"outputs\": [\"norms\"]}";

static void Check(KilnStatus status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_last_error());
  exit(1);
}

int main(void) {
  const KilnGraph graph = {.data = kGraph, .size = sizeof kGraph - 1};
  KilnArtifact artifact;
  KilnKernel* kernel = NULL;
  Check(kiln_compile(&graph, NULL, &artifact));
  Check(kiln_load(artifact.data, artifact.size, &kernel));
  kiln_release(&artifact);

  float x[2][2] = {{3, 4}, {5, 12}};
  float norms[2];
  int64_t shape[] = {2, 2};
  const DLDevice cpu = {kDLCPU, 0};
  const DLDataType f32 = {kDLFloat, 32, 1};
  const DLTensor input = {.data = x, .device = cpu, .ndim = 2, .dtype = f32, .shape = shape};
  const DLTensor output = {.data = norms, .device = cpu, .ndim = 1, .dtype = f32, .shape = shape};
  Check(kiln_launch(kernel, &input, 1, &output, 1, NULL));
  printf("%g %g\n", norms[0], norms[1]);

  kiln_free(kernel);
  return 0;
}
