foreach(example 01_broadcast 02_checkpoint 03_workspaces 04_lazy)
  add_executable(example_${example} ${example}.cpp)
  target_link_libraries(example_${example} PRIVATE repliq::repliq)
endforeach()
