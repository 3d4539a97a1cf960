"""Build the package from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

here = Path(__file__).parent
parser = ConfigParser()
parser.read(here / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
package = settings["lib_path"]
extras = [key.removesuffix("_requirements") for key in settings if key.endswith("_requirements")]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"].split(),
    license="Apache-2.0 AND CC-BY-SA-3.0",  # the code, and the packaged MNIST
    python_requires=f">={settings['min_python']}",
    packages=[*find_packages(include=[package, f"{package}.*"]), f"{package}.mnist"],
    package_data={
        package: ["py.typed"],
        f"{package}.mnist": ["*.gz", "MD5SUMS", "NOTICE.md"],
        f"{package}._released": ["*.json"],
        f"{package}.report": ["*.jinja", "*.css"],
        f"{package}.data": ["*.npz"],
    },
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in extras},
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
