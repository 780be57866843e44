import subprocess


def certificate(folder, host):
    """Writes a self-signed cert.pem and its key.pem, for a host name or an IP address."""
    folder.mkdir(exist_ok=True)
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        f"-keyout key.pem -out cert.pem -subj /CN={host} "
        f"-addext subjectAltName={'IP' if host[0].isdigit() else 'DNS'}:{host}"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"
