#pragma once

#include <c10/core/Device.h>

namespace torchwick::backend {

// Makes PrivateUse1 our device. Loading the extension registers nothing, since that would displace other accelerators.
void register_device();

void synchronize(c10::DeviceIndex index);

}  // namespace torchwick::backend
