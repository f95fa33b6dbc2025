# Builds the tuned kernels for the CPU, with their drivers and the emulator's own tests.
ROOT := ../..
BUILD ?= $(ROOT)/build/emulator
CUDA_HOME ?= /usr/local/cuda
CUDA_INCLUDE ?= $(CUDA_HOME)/include

KERNELS ?= $(addprefix $(ROOT)/csrc/,core/copy.cu core/tensor_map.cu ops/conv2d/choose.cpp \
                                     ops/conv2d/estimate.cpp ops/conv2d/narrow/plan.cpp \
                                     ops/conv2d/pointwise/limits.cpp ops/conv2d/wide/tiling.cpp) \
           $(filter-out %/naive.cu,$(shell find $(ROOT)/csrc/ops/conv2d -name '*.cu'))
MATMUL := csrc/core/tensor_map.cu \
          $(filter-out %/naive.cu %/op.cpp %/cpu.cpp, \
              $(shell cd $(ROOT) && find csrc/ops/matmul -name '*.cu' -o -name '*.cpp'))

# include/ comes first, so that its ptx/ hides the real one. Fortified longjmp refuses to switch
# stacks. A misaligned access, which a CPU forgives and a GPU does not, stops the program.
FLAGS := -std=c++20 -Iinclude -I. -I$(ROOT)/csrc -isystem $(CUDA_INCLUDE) -MMD -MP \
         -Wall -Wno-unknown-pragmas -Wno-psabi -Wno-class-memaccess -Wno-unused-but-set-variable \
         -fno-strict-aliasing -U_FORTIFY_SOURCE
ALIGNMENT := -fsanitize=alignment -fno-sanitize-recover=alignment
KERNEL_FLAGS := -O1 $(ALIGNMENT) -include cuda_language.h -x c++

MACHINE := $(patsubst %,$(BUILD)/%.o,$(wildcard machine/*.cpp))
DRIVER := $(patsubst %,$(BUILD)/%.o,$(filter-out %_cases.cpp,$(wildcard driver/*.cpp)))

$(BUILD)/conv_cases $(BUILD)/fit_cases: $(KERNELS:$(ROOT)/%=$(BUILD)/%.o) $(MATMUL:%=$(BUILD)/%.o)
$(BUILD)/matmul_cases: $(MATMUL:%=$(BUILD)/%.o)
$(BUILD)/conv_cases $(BUILD)/fit_cases $(BUILD)/matmul_cases: $(BUILD)/%: $(BUILD)/driver/%.cpp.o $(DRIVER) $(MACHINE)
$(BUILD)/self_test: $(BUILD)/self_test.cu.o $(MACHINE)
$(BUILD)/conv_cases $(BUILD)/fit_cases $(BUILD)/matmul_cases $(BUILD)/self_test:
	$(CXX) $(ALIGNMENT) $^ -o $@

OPTIMIZE := -O1
$(BUILD)/machine/tensor_core.cpp.o $(BUILD)/driver/reference.cpp.o: OPTIMIZE := -O3

$(BUILD)/%.cpp.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(OPTIMIZE) $(CXXFLAGS) -c $< -o $@

vpath %.cpp $(ROOT)
vpath %.cu $(ROOT)
$(BUILD)/%.cu.o: %.cu Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(KERNEL_FLAGS) $(CXXFLAGS) -c $< -o $@

HEAT := $(shell find $(ROOT)/csrc/ops/heat_steps -name '*.cu')
$(BUILD)/heat_cases: $(HEAT:$(ROOT)/%=$(BUILD)/%.o) $(BUILD)/heat_cases.cu.o $(MACHINE)
SOFTMAX := $(wildcard $(ROOT)/csrc/ops/softmax/tuned/*.cu)
$(BUILD)/fit_cases: $(patsubst $(ROOT)/%,$(BUILD)/%.o,$(HEAT) $(SOFTMAX))
$(BUILD)/softmax_cases: $(SOFTMAX:$(ROOT)/%=$(BUILD)/%.o) $(BUILD)/softmax_cases.cu.o $(MACHINE)
$(BUILD)/heat_cases $(BUILD)/softmax_cases:
	$(CXX) $(ALIGNMENT) $^ -o $@

STREAMING := $(addprefix $(ROOT)/csrc/,core/copy.cu ops/rearrange/overlay.cu) \
             $(wildcard $(ROOT)/csrc/ops/arithmetic/sums/*.cu)
$(BUILD)/streaming_cases: $(STREAMING:$(ROOT)/%=$(BUILD)/%.o) $(BUILD)/streaming_cases.cu.o $(MACHINE)
	$(CXX) $(ALIGNMENT) $^ -o $@

PROGRAMS := conv_cases fit_cases heat_cases matmul_cases self_test softmax_cases streaming_cases
.PHONY: $(PROGRAMS)
$(PROGRAMS): %: $(BUILD)/%

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
