"""The NuGet package, and this folder's program on it outside the checkout, for .NET and for Mono."""

import base64
import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from inlay import __version__
from tests.packaging.packages import make, snippet
from tests.support import LIBRARY, ROOT, require, run

DOTNET = os.environ.get("DOTNET") or shutil.which(ROOT / "build/dotnet/lib/dotnet/dotnet") or shutil.which("dotnet")
SETTINGS = dict(re.findall(r"export (DOTNET_\w+) := (\w+)", (ROOT / "packaging/csharp.mk").read_text()))
# netstandard2.1 is what Unity compiles against.
PROJECT = f"""<Project Sdk="Microsoft.NET.Sdk">
  <PropertyGroup>
    <TargetFrameworks>net8.0;netstandard2.1</TargetFrameworks>
    <OutputType>Exe</OutputType>
    <LangVersion>9.0</LangVersion>
    <Nullable>enable</Nullable>
    <AllowUnsafeBlocks>true</AllowUnsafeBlocks>
    <RunAnalyzers>false</RunAnalyzers>
    <NuGetAudit>false</NuGetAudit>
  </PropertyGroup>
  <ItemGroup>
    <PackageReference Include="Inlay.Gpu" Version="{__version__}" />
  </ItemGroup>
</Project>
"""
# The words by which the snippets of docs/csharp.md are found.
SNIPPETS = ["Embedder.Load", "ChatAsync", ".Poll()", "Agents.Load", "ZipFile", "InlayHandle"]


def manual():
    """A source in which each snippet is a method. They are compiled, and not run."""
    spaces = ["System", "System.IO", "System.IO.Compression", "System.Threading", "System.Threading.Tasks", "Inlay"]
    blocks = [snippet("docs/csharp.md", "csharp", word).replace("using Inlay;", "") for word in SNIPPETS]
    given = "string typed, CancellationToken token, Conversation guard, float[] senses, float[] actions"
    methods = [
        f"{'async Task' if 'await' in block else 'unsafe void'} Snippet{index}({given}) {{\n{block}}}"
        for index, block in enumerate(blocks)
    ]
    usings = "".join(f"using {space};\n" for space in [*spaces, "Inlay.Interop"])
    return f"{usings}class Manual {{ LanguageModel model = null!;\n{''.join(methods)} }}\n"


def build_hosts(folder):
    """Returns the command that starts the program, for each runtime."""
    if not DOTNET:
        pytest.skip("needs the .NET SDK: see `make setup`")
    feed, project = folder / "feed", folder / "host"
    make("nuget", "BUILD=0", f"INLAY_LIBRARY={LIBRARY}", f"NUGET_FOLDER={feed}", f"DOTNET={DOTNET}")
    project.mkdir()
    for source in Path(__file__).parent.glob("*.cs"):
        shutil.copy(source, project)
    (project / "Host.csproj").write_text(PROJECT)
    (project / "Manual.cs").write_text(manual())
    options = ["--source", feed, "--packages", folder / "packages", "--disable-build-servers"]
    run(DOTNET, "build", *options, cwd=project, **SETTINGS)

    # As for Unity: both libraries are taken out of the package.
    for_mono = project / "bin/Debug/netstandard2.1"
    with zipfile.ZipFile(feed / f"Inlay.Gpu.{__version__}.nupkg") as package:
        for name in package.namelist():
            if name.endswith((".dll", ".so")):
                (for_mono / Path(name).name).write_bytes(package.read(name))
    return {"dotnet": [DOTNET, project / "bin/Debug/net8.0/Host.dll"], "mono": ["mono", for_mono / "Host.dll"]}


class Host:
    def __init__(self, command):
        require(command[0])
        self.command = command

    def play(self, scene, model, texts=(), device="cpu"):
        """Returns the lines that a scene prints. glibc overwrites what is freed, so that using it shows."""
        # An argument cannot hold a NUL.
        encoded = [base64.b64encode(text.encode()).decode() for text in texts]
        printed = run(*self.command, scene, device, model, *encoded, MALLOC_PERTURB_=255, **SETTINGS)
        *lines, last = printed.splitlines()
        assert last == "done"
        return lines


def floats(line):
    return np.array(line.split(), np.float32)


def decoded(line):
    return base64.b64decode(line).decode()
