//! A graphics card emulated on the host, behind the driver's entry points.
