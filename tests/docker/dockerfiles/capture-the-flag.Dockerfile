FROM debian-test:12
RUN useradd -m player && echo 'flag{x}' > /root/flag && chmod 400 /root/flag
RUN cp /usr/bin/id /home/player/vuln && chown root:player /home/player/vuln && chmod 4750 /home/player/vuln
RUN cp /usr/bin/true /usr/local/bin/bind && setcap cap_net_bind_service=+ep /usr/local/bin/bind
USER player
WORKDIR /home/player
RUN ./vuln -u > euid && /usr/sbin/getcap /usr/local/bin/bind > capabilities
