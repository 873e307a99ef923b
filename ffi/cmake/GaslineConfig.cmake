# find_package(Gasline) gives these targets:
#
#   Gasline::gasline  the static library, with the conduit chosen at run time. It has OpenSHMEM too
#   Gasline::shared   libgasline.so, for modules that share a job
#   Gasline::command  the gasline command, as in add_test(NAME t COMMAND Gasline::command run -n 2 ...)

include("${CMAKE_CURRENT_LIST_DIR}/GaslineSettings.cmake")
get_filename_component(_gasline_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_gasline_prefix "${_gasline_prefix}/../../.." ABSOLUTE)

if(NOT TARGET Gasline::gasline)
  add_library(Gasline::gasline STATIC IMPORTED)
  add_library(Gasline::shared SHARED IMPORTED)
  add_executable(Gasline::command IMPORTED)

  set_target_properties(Gasline::gasline Gasline::shared PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_gasline_prefix}/include"
    INTERFACE_COMPILE_DEFINITIONS "_GNU_SOURCE=1;GASNET_PAR"
    INTERFACE_LINK_LIBRARIES "${_gasline_link_flags};${_gasline_libraries}")
  set_target_properties(Gasline::gasline PROPERTIES
    IMPORTED_LOCATION "${_gasline_prefix}/lib/libgasline.a")
  set_target_properties(Gasline::shared PROPERTIES
    IMPORTED_LOCATION "${_gasline_prefix}/lib/libgasline.so"
    IMPORTED_SONAME libgasline.so)
  set_target_properties(Gasline::command PROPERTIES
    IMPORTED_LOCATION "${_gasline_prefix}/bin/gasline")
endif()

unset(_gasline_prefix)
unset(_gasline_link_flags)
unset(_gasline_libraries)
