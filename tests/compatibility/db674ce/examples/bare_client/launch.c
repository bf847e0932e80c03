/* Runs the kernel that request.py gets, with nothing of kiln's but the C header.
 *
 *   launch             prints this machine's target and the runtime's ABI, for the request
 *   launch ARTIFACT    runs the kernel on a small matrix */

#include <kiln/runtime/kiln.h>
#include <stdio.h>
#include <stdlib.h>

static const DLDevice kCpu = {kDLCPU, 0};

static void Check(KilnStatus status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_last_error());
  exit(1);
}

static KilnKernel* Load(const char* path) {
  static char artifact[1 << 20];
  FILE* file = fopen(path, "rb");
  if (file == NULL) {
    perror(path);
    exit(1);
  }
  const size_t size = fread(artifact, 1, sizeof artifact, file);
  fclose(file);
  KilnKernel* kernel = NULL;
  Check(kiln_load(artifact, size, &kernel));
  return kernel;
}

int main(int argc, char** argv) {
  if (argc < 2) {
    char target[32];
    Check(kiln_target(kCpu, target, sizeof target));
    printf("%s %u\n", target, kiln_artifact_abi());
    return 0;
  }
  KilnKernel* kernel = Load(argv[1]);

  float x[2][3] = {{1, 2, 3}, {4, 5, 6}};
  int64_t shape[] = {2, 3};
  const DLTensor input = {
      .data = x, .device = kCpu, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  KilnTensorType type;
  Check(kiln_output_types(kernel, &input, 1, &type));

  float sums[2];
  const DLTensor output = {
      .data = sums, .device = kCpu, .ndim = type.ndim, .dtype = type.dtype, .shape = type.shape};
  Check(kiln_launch(kernel, &input, 1, &output, 1, NULL));
  printf("%g %g\n", sums[0], sums[1]);

  kiln_free(kernel);
  return 0;
}
