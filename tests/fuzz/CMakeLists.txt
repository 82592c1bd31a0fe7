# Other builds only compile them, so that they are kept in step and linted.
if(NOT REPLIQ_FUZZERS)
  add_library(fuzzers OBJECT checkpoint.cpp delta.cpp entry.cpp handshake.cpp manifest.cpp messages.cpp)
  target_link_libraries(fuzzers PRIVATE repliq_objects)
  set_target_properties(fuzzers PROPERTIES UNITY_BUILD OFF)
  return()
endif()

foreach(name checkpoint delta handshake manifest messages)
  add_executable(fuzz_${name} ${name}.cpp entry.cpp)
  target_include_directories(fuzz_${name} PRIVATE ..)
  target_link_libraries(fuzz_${name} PRIVATE repliq_objects)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
