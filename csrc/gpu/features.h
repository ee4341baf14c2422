#pragma once

#include "gpu/library.h"

namespace torchwick::gpu {

struct Feature {
  WGPUFeatureName id;
  const char* name;
};

inline const Feature kSubgroups{static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup), "subgroups"};
inline const Feature kTimestamps{WGPUFeatureName_TimestampQuery, "timestamp-query"};
inline const Feature kFeatures[] = {
    kSubgroups,
    kTimestamps,
    {WGPUFeatureName_ShaderF16, "shader-f16"},
    {static_cast<WGPUFeatureName>(WGPUNativeFeature_ShaderInt64), "shader-int64"},
};

}  // namespace torchwick::gpu
