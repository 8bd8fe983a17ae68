# The packages' scripts need a shell, which is not in rpm's database on Debian.
Name: shell
Version: 1
Release: 1
Summary: Stands for the system's shell
License: MIT
BuildArch: noarch
Provides: /bin/sh

%description
Stands for the system's shell.

%files
