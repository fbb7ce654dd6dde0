// Runs graphs in ONNX Runtime with a kernel library. Usage: run_on_arm LIBRARY [MODEL N C H W]...
// Each reads MODEL.in and writes its last output to MODEL.out, both as raw floats.
#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <fstream>
#include <iostream>

int main(int count, char** arguments) {
  const Ort::Env environment(ORT_LOGGING_LEVEL_ERROR, "test");
  Ort::AllocatorWithDefaultOptions allocator;
  for (int i = 2; i + 4 < count; i += 5) {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(2).RegisterCustomOpsLibrary(arguments[1]);
    const std::string model = arguments[i];
    Ort::Session session(environment, model.c_str(), options);
    int64_t shape[4];
    for (int axis = 0; axis < 4; ++axis) shape[axis] = std::stol(arguments[i + 1 + axis]);
    Ort::Value x = Ort::Value::CreateTensor<float>(allocator, shape, 4);
    const auto bytes = [](Ort::Value& value) { return 4 * value.GetTensorTypeAndShapeInfo().GetElementCount(); };
    std::ifstream(model + ".in").read(x.GetTensorMutableData<char>(), bytes(x));
    const char *input = "pixel_values", *output = "stage2";
    Ort::Value y = std::move(session.Run({}, &input, &x, 1, &output, 1)[0]);
    std::ofstream(model + ".out").write(y.GetTensorMutableData<char>(), bytes(y));
    const auto latest = dlsym(dlopen(arguments[1], RTLD_NOW), "swin_deploy_latest_kernels");
    std::cout << reinterpret_cast<const char* (*)()>(latest)() << "\n";
  }
}
