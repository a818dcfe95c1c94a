<mujoco model="three-link arm">
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" damping="0.3" armature="0.03"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.3" contype="0" conaffinity="0"/>
    <motor ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <body name="upper_arm">
      <joint name="shoulder"/>
      <geom/>
      <body name="forearm" pos="0 0 -0.3">
        <joint name="elbow"/>
        <geom/>
        <body name="hand" pos="0 0 -0.3">
          <joint name="wrist"/>
          <geom/>
          <body name="payload" pos="0 0 -0.3">
            <geom name="payload" fromto="0 0 0 0 0 -0.02" mass="0.5"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder" gear="6"/>
    <motor joint="elbow" gear="3"/>
    <motor joint="wrist" gear="1"/>
  </actuator>
  <sensor>
    <jointpos name="shoulder_angle" joint="shoulder"/>
    <jointpos name="elbow_angle" joint="elbow"/>
    <jointpos name="wrist_angle" joint="wrist"/>
    <jointvel name="shoulder_speed" joint="shoulder"/>
    <jointvel name="elbow_speed" joint="elbow"/>
    <jointvel name="wrist_speed" joint="wrist"/>
  </sensor>
</mujoco>
