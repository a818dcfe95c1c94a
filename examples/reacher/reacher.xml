<mujoco model="two-link reacher">
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 0 1" damping="0.3" armature="0.01"/>
    <geom type="capsule" size="0.02" contype="0" conaffinity="0"/>
    <motor ctrlrange="-1 1" gear="2"/>
  </default>
  <worldbody>
    <light pos="0 0 2"/>
    <body name="upper_arm">
      <joint name="shoulder"/>
      <geom fromto="0 0 0 0.3 0 0"/>
      <body name="forearm" pos="0.3 0 0">
        <joint name="elbow"/>
        <geom fromto="0 0 0 0.3 0 0"/>
        <body name="payload" pos="0.3 0 0">
          <geom type="sphere" size="0.04" mass="0.3"/>
          <site name="hand"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="shoulder" joint="shoulder"/>
    <motor name="elbow" joint="elbow"/>
  </actuator>
</mujoco>
